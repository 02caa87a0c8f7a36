"""ONNX's operators, one family in each file. Importing this package enters them in the table.

Each is a short function over aten operators, which infers shapes on meta tensors and runs on real
ones. To write one, follow these rules (the readers are in `opkit.graph.ir.fake_tensor`):

- Inputs come in order, as None where they are left out, and attributes come by keyword. A function
  may also take the keywords `outputs` (the node's number of outputs) and `device`.
- Lengths may be symbolic, so compare them only through `known`, `require`, `require_equal`,
  `broadcast` and `select`. Require only what ONNX Runtime requires, because inference reports every
  condition and relies on it afterwards.
- Read an operand's elements with `partial_elements` (integers and expressions), `numbers` (floats
  too) or `truth`. Each gives None for an unknown element, which happens only on "meta". Do not read
  an operand on "meta" if no shape depends on it.
- If an unknown element decides a length, use `unknown_length(name)` for that length and return
  `FakeTensor(dims, dtype)`, so that the rank and the other lengths stay known. If even the rank is
  unknown, return `TensorShape(None, dtype)`.
- Data propagation carries the elements of small tensors through the aten calls. `tensor_of` makes a
  tensor of given elements.
- A sequence is a `TensorSequence`. Return it inside a list of the outputs.
- A subgraph arrives as a `Body`. `body(*inputs, when=...)` runs it, or infers it on "meta".
"""

from opkit.graph.onnx.ops import (  # noqa: F401
    activations,
    attention,
    control_flow,
    conv,
    detection,
    factories,
    grid_sample,
    indexing,
    linalg,
    losses,
    math,
    microsoft,
    normalization,
    pooling,
    quantization,
    random,
    reductions,
    resize,
    rnn,
    sequences,
    shape,
    signal,
    slices,
)
