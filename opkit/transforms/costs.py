"""What one call costs: its floating-point operations (FLOPs), and the bytes that it reads.

All of opkit's formulas are here. They are for the operators that have a kernel, so a composite or
an ONNX node costs what its calls do. They read only shapes, so a length may be an expression.

A multiply-add is 2 FLOPs, and any other step is 1, even `exp`. The count is that of the textbook
algorithm, whatever the kernel does to save work.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from opkit.core.conditions import known
from opkit.core.dims import Dim, product
from opkit.core.dtypes import FLOATS
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.operator import Operator

Arguments: TypeAlias = Mapping[str, Any]  # of one call, by the names in its schema
Formula: TypeAlias = Callable[[Arguments, Sequence[Tensor]], Dim]  # it gets the results too


def arguments_of(op: Operator, args: Sequence[object], kwargs: Arguments) -> Arguments:
    """A call's arguments by name, as a dispatch mode gets them."""
    return {**dict(zip((each.name for each in op.schema.arguments), args, strict=False)), **kwargs}


def _numel(tensor: Tensor) -> Dim:
    return tensor.descriptor.numel


def _product(left: str) -> Formula:
    """Each result is a sum along the last axis of the argument `left`."""
    return lambda given, results: 2 * _numel(results[0]) * given[left].shape[-1]


def _windows(given: Arguments, output: Tensor) -> Dim:
    """Every weight is used once at each position: the output's, or the input's if transposed."""
    batch, _, *positions = (given["input"] if given["transposed"] else output).shape
    return 2 * batch * product(positions) * _numel(given["weight"])


def _convolution_backward(given: Arguments, results: Sequence[Tensor]) -> Dim:
    # PyTorch counts the weight's gradient as if there were one group.
    count: int = given["output_mask"][0] + given["output_mask"][1] * given["groups"]
    return count * _windows(given, given["grad_output"])


# These are what `torch.utils.flop_counter` counts. Like it, they leave a bias out.
PRODUCTS: dict[str, Formula] = {
    "aten::mm": _product("self"),
    "aten::bmm": _product("self"),
    "aten::addmm": _product("mat1"),
    "aten::addmm_": _product("mat1"),
    "aten::baddbmm": _product("batch1"),
    "aten::convolution": lambda given, results: _windows(given, results[0]),
    "aten::convolution_backward": _convolution_backward,
}


def _packed_convolution(given: Arguments, results: Sequence[Tensor]) -> Dim:
    *window, depth, _ = given["filters"].shape[2:]
    batch, _, *positions = (given["input"] if given["transposed"] else results[0]).shape
    return product([2, batch, *positions, *window, depth, given["channels"]])


def _attention(given: Arguments, results: Sequence[Tensor]) -> Dim:
    """Two products, and the scaling and the softmax of the scores between them."""
    keys = sum(x.shape[2] for x in tensors_in([given["key"], given["past_key"]]))
    *queries, width = given["query"].shape
    return product([*queries, keys, 2 * width + 1 + _SOFTMAX + 2 * results[0].shape[-1]])


def _per_result(steps: int) -> Formula:
    return lambda given, results: steps * _numel(results[0])


def _per_input(steps: int) -> Formula:
    return lambda given, results: steps * _numel(tensors_in([*given.values()])[0])


def _pooling(given: Arguments, results: Sequence[Tensor]) -> Dim:
    window = given["kernel_size"]  # one length stands for both
    return product([_numel(results[0]), window[0], window[-1]])


def _distances(given: Arguments, results: Sequence[Tensor]) -> Dim:
    return 3 * _numel(results[0]) * tensors_in([*given.values()])[0].shape[-1]


def _each(names: str, formula: Formula) -> dict[str, Formula]:
    return {name if "::" in name else f"aten::{name}": formula for name in names.split()}


_SOFTMAX = 5  # the maximum, the subtraction, exp, the sum and the division
_FORMULAS: dict[str, Formula] = {
    **PRODUCTS,
    **_each("dot mv", _product("self")),
    "aten::addmv": _product("mat"),
    **_each("fused::linear fused::linear_integers fused::linear_nbits", _product("input")),
    "fused::convolution": _packed_convolution,
    "fused::attention": _attention,
    **_each("_softmax _log_softmax", _per_input(_SOFTMAX)),
    **_each("var var_mean logsumexp fused::rms_norm", _per_input(4)),
    # Four steps for the mean and the variance, and three to scale, weigh and shift.
    **_each("native_layer_norm native_group_norm", _per_input(7)),
    **_each("_native_batch_norm_legit _native_batch_norm_legit_functional", _per_input(7)),
    **_each("_native_batch_norm_legit_no_training linalg_vector_norm", _per_input(2)),
    **_each("max_pool2d max_pool2d_with_indices avg_pool2d", _pooling),
    **_each("_cdist_forward _pdist_forward", _distances),
    # A multiply-add for each neighbour that is weighed.
    "aten::upsample_linear1d": _per_result(2 * 2),
    **_each("upsample_bilinear2d _upsample_bilinear2d_aa", _per_result(2 * 4)),
    "aten::upsample_trilinear3d": _per_result(2 * 8),
    **_each("upsample_bicubic2d _upsample_bicubic2d_aa", _per_result(2 * 16)),
    **_each("scatter_add scatter_reduce", lambda given, results: _numel(given["index"])),
    "aten::index_add": lambda given, results: _numel(given["source"]),
    **_each("cumsum cumprod cummax cummin _adaptive_avg_pool2d", _per_input(1)),
    **_each("erfc erfinv native_dropout", _per_result(1)),
    **_each("where masked_fill", _per_result(0)),  # they only choose
}
_LOOKUPS = {"aten::embedding", "aten::index_select", "aten::gather", "aten::index"}


def flops(op: Operator, given: Arguments, results: Sequence[Tensor]) -> Dim:
    """Copying, sorting, drawing random numbers and arithmetic on indices all count as 0."""
    if formula := _FORMULAS.get(op.schema.name):
        is_product = op.schema.name in PRODUCTS or op.schema.name.startswith("fused::")
        return formula(given, results) if is_product or _has_floats(given, results) else 0
    if Tag.pointwise in op.tags and _has_floats(given, results):
        return _numel(results[0])
    if Tag.reduction in op.tags and _has_floats(given, results):
        return _per_input(1)(given, results)
    return 0


def has_formula(op: Operator) -> bool:
    """False for a user's operator, unless a tag says what kind it is."""
    kinds = {Tag.pointwise, Tag.reduction, Tag.view, Tag.data_movement}
    return op.schema.name.startswith(("aten::", "fused::")) or bool(kinds & op.tags)


def _has_floats(given: Arguments, results: Sequence[Tensor]) -> bool:
    return any(tensor.dtype in FLOATS for tensor in tensors_in([*given.values(), *results]))


def footprint(tensor: Tensor) -> Dim:
    """The bytes of its elements. Along a broadcast axis, they are all the same one."""
    axes = zip(tensor.shape, tensor.strides, strict=True)
    lens = [n for n, stride in axes if not known(stride == 0) or known(n == 0)]
    return product(lens) * tensor.dtype.itemsize


def reads(
    op: Operator, given: Arguments, results: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Dim]]:
    """Each argument whose elements the call reads, and how many bytes of it."""
    name, inputs = op.schema.name, tensors_in([*given.values()])
    if Tag.view in op.tags or (name.startswith("aten::") and name.endswith("_like")):
        return
    if name in _LOOKUPS:  # of the table, only what the indices pick
        yield inputs.pop(0), footprint(results[0])
    elif name == "fused::convolution" and given["winograd"] is not None:  # it reads one of the two
        inputs = [each for each in inputs if each is not given["filters"]]
    yield from ((each, footprint(each)) for each in inputs)
