"""The operators of the domain `com.microsoft`, which ONNX Runtime's optimizer and quantizers write.

Most are a few of ONNX's own operators in one node, and are written over those. They mean what the
runtime's CPU kernels compute. ONNX has no schema for them, so a function's signature is its schema:
`schemas.checked_call` holds each node to it. An option that opkit lacks raises UnsupportedError.
"""

from opkit.graph.onnx.ops.microsoft import (  # noqa: F401
    attention,
    blocks,
    fusions,
    group_query_attention,
    integer_products,
    normalization,
    quantized,
)
