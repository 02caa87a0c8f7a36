"""Weight-only quantization: the constant matrix of each product becomes codes of 8 or 4 bits.

Unlike the other rewrites, this one changes results, so `graph.compile` never runs it by itself. It
needs no shapes, and takes a graph of ONNX or aten nodes before or after lowering.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opkit.core.creation import from_numpy
from opkit.core.dtypes import DType, bfloat16, float16, float32
from opkit.core.errors import InvalidValueError
from opkit.core.progress import slow
from opkit.core.storage import release_pages
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.rewrites.matching import arguments
from opkit.graph.compiler.simplify import remove_dead_pure
from opkit.graph.execution import default_dispatch_state
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.graph import Fixed, Graph
from opkit.graph.ir.interpreter import Interpreter
from opkit.graph.ir.nodes import (
    ATEN,
    CONSTANT,
    FORWARD,
    ONNX,
    PULL,
    Node,
    Value,
    as_value,
    blame,
    constant_of,
    is_a,
    post_order,
)
from opkit.graph.ir.rewriter import Rewriter
from opkit.kernels.fused.quantized.blocks import SMALLEST_BLOCK, quantize_blocks

# A scale of 4 bytes adds a sixteenth to a block of 8-bit codes, and a quarter at 4 bits.
_BLOCK_SIZES = {8: 64, 4: 32}
_SAME = ("Identity", "aten::alias", "aten::detach", "aten::clone")
_RESHAPES = ("aten::view", "aten::reshape", "aten::_unsafe_view")
_DEQUANTIZERS = ("DequantizeLinear", "fused::dequantize")


@dataclass(frozen=True)
class _Matrix:
    """A matrix with a row for each column of a product's result: `value`, or its transpose."""

    value: Value
    is_transposed: bool
    is_widened: bool = field(default=False, compare=False)  # from 16 bits to float32


class _Product(NamedTuple):
    """`alpha * x @ weight.T + beta * bias`."""

    x: Value
    weight: _Matrix
    bias: Value | None = None
    alpha: float = 1
    beta: float = 1
    is_x_transposed: bool = False
    lens: Sequence[int] = ()  # that the weight must have, where a batch was made of it


class _Quantized(NamedTuple):
    """The constants that stand for a weight in the new graph."""

    codes: Value
    scales: Value
    lens: tuple[int, int]
    dtype: DType
    bits: int


def quantize_weights(graph: Graph, bits: int = 8) -> Graph:
    """Each product with a constant float matrix becomes `fused::matmul_nbits`, at 8 or 4 bits.

    Results change a little. A matrix that is also an embedding table gets 8 bits, and the lookup
    reads the same codes. A matrix stays as it is if it is float64, holds an infinity or NaN, is
    quantized already, or has under 16 numbers for each output.
    """
    if type(bits) is not int or bits not in _BLOCK_SIZES:
        raise InvalidValueError(f"quantize_weights: 'bits' must be 8 or 4, found {bits!r}.")
    quantizer = _Quantizer(graph, bits)
    with default_dispatch_state(), slow("quantizing the weights", len(graph.nodes)) as advance:
        for node in graph.nodes:
            with blame(node):
                quantizer.add(node)
            advance()
    return quantizer.finished()


class _Quantizer:
    def __init__(self, graph: Graph, bits: int) -> None:
        self._rewriter, self._bits = Rewriter(graph), bits
        constants = _constant_values(graph)
        products = ((node, _product(node)) for node in graph.nodes)
        self._products = {n: p for n, p in products if p and p.weight.value in constants}
        weights = {product.weight for product in self._products.values()}
        tables = ((node, _table(node)) for node in graph.nodes)
        self._lookups = {node: table for node, table in tables if table and table in weights}
        self._weights: dict[_Matrix, _Quantized | None] = {}

    def add(self, node: Node) -> None:
        start, result = len(self._rewriter.graph.nodes), None
        if (product := self._products.get(node)) and (weight := self._weight(product.weight)):
            result = self._multiply(node, product, weight)
        elif node in self._lookups and (weight := self._weight(self._lookups[node])):
            result = self._look_up(node, weight)
        if result is None:
            self._rewriter.copy(node)
        else:
            self._rewriter.take_names(node, start, [result])

    def finished(self) -> Graph:
        """The new graph, without the floats that nothing reads any more."""
        new, signature = self._rewriter.graph, self._rewriter.old._signature
        used = [matrix.value.node for matrix, weight in self._weights.items() if weight]
        built_in = signature.defaults.keys() & {node.name for node in post_order(used)}
        why = Fixed("quantize_weights has built its default into the graph.")
        new._signature = replace(
            signature,
            fixed={**signature.fixed, **dict.fromkeys(built_in, why)},
            defaults={k: shape for k, shape in signature.defaults.items() if k not in built_in},
        )
        return remove_dead_pure(new)

    def _weight(self, matrix: _Matrix) -> _Quantized | None:
        if matrix not in self._weights:
            self._weights[matrix] = self._quantize(matrix)
        return self._weights[matrix]

    def _quantize(self, matrix: _Matrix) -> _Quantized | None:
        tensor = _Reader().compute(matrix.value)
        if tensor.ndim != 2 or tensor.dtype not in (float32, float16, bfloat16):
            return None
        rows = tensor.numpy().T if matrix.is_transposed else tensor.numpy()
        count, length = rows.shape
        if not count or length < SMALLEST_BLOCK:
            return None
        bits = 8 if matrix in self._lookups.values() else self._bits
        block_size = min(_BLOCK_SIZES[bits], 1 << (length - 1).bit_length())
        found = quantize_blocks(rows, bits, block_size)
        release_pages(tensor.storage)
        if found is None:
            return None
        graph, unused = self._rewriter.graph, self._rewriter.unused
        codes, scales = (
            as_value(graph.constant(constant_of(from_numpy(array)), unused(name)))
            for array, name in zip(found, _names(matrix.value), strict=True)
        )
        return _Quantized(codes, scales, (count, length), tensor.dtype, bits)

    def _multiply(self, node: Node, product: _Product, weight: _Quantized) -> Value | None:
        if product.lens and tuple(product.lens) != weight.lens:
            return None
        aten, (x, bias) = ops.aten, self._rewriter.translated((product.x, product.bias))
        x = self._call(node, aten.t.default, x) if product.is_x_transposed else x
        operands = x, weight.codes, weight.scales, None, weight.lens[1], weight.bits
        y = self._call(node, ops.fused.matmul_nbits.default, *operands)
        y = y if product.alpha == 1 else self._call(node, aten.mul.Scalar, y, product.alpha)
        if bias is None or product.beta == 0:
            return y
        bias = bias if product.beta == 1 else self._call(node, aten.mul.Scalar, bias, product.beta)
        return self._call(node, aten.add.Tensor, y, bias)

    def _look_up(self, node: Node, weight: _Quantized) -> Value:
        """The same lookup in the codes and in the scales, and then the floats of those rows."""
        flat = self._call(node, ops.aten.view.default, weight.codes, [weight.lens[0], -1])
        rest, options = self._rewriter.translated((node.arguments[1:], node.attributes))
        rows = [self._call(node, node.op, each, *rest, **options) for each in (flat, weight.scales)]
        dequantize = ops.fused.dequantize_rows.default
        dtype = float32 if self._lookups[node].is_widened else weight.dtype
        return self._call(node, dequantize, *rows, weight.lens[1], dtype)

    def _call(self, old: Node, op: object, /, *args: object, **options: object) -> Value:
        dialect = ATEN if isinstance(op, Operator) else old.dialect
        outputs = [self._rewriter.unused(old.outputs[0].name)]
        graph = self._rewriter.graph
        return as_value(
            graph.add(dialect, op, args, attributes=options, outputs=outputs, name=old.name)
        )


def _names(weight: Value) -> tuple[str, str]:
    return f"{weight.name}.codes", f"{weight.name}.scales"


class _Reader(Interpreter):
    """Computes a constant value, and leaves no weight loaded that was not loaded before."""

    def compute(self, value: Value) -> Tensor:
        self.run(list(post_order([value.node])))
        return self.env[value]

    def run_node(self, node: Node) -> Sequence[Tensor | None]:
        if is_a(node, CONSTANT):
            return [node.attributes["value"].read()]
        return super().run_node(node)


def _constant_values(graph: Graph) -> set[Value]:
    """The values that depend on no input, less those that are made from quantized ones."""
    found: set[Value] = set()
    for node in graph.nodes:
        is_plain = not is_a(node, PULL) and is_pure(node) and node.op_name not in _DEQUANTIZERS
        if is_plain and found.issuperset(node.inputs):
            found.update(node.outputs)
    return found


def _name(node: Node) -> str:
    """Such as "Gemm" or "aten::mm", if the operator has its usual meaning."""
    return node.op_name if node.dialect in (ATEN, ONNX) and is_pure(node) else ""


def _product(node: Node) -> _Product | None:
    name, options = _name(node), node.attributes
    if name in ("MatMul", "Gemm") and len(node.arguments) > 1:
        x, weight, *rest = node.arguments
        factors = options.get("alpha", 1), options.get("beta", 1)
        matrix = _matrix(weight, not options.get("transB"))
        is_x_transposed = bool(options.get("transA"))
        return _Product(x, matrix, rest[0] if rest else None, *factors, is_x_transposed)
    if name not in ("aten::linear", "aten::mm", "aten::matmul", "aten::addmm", "aten::bmm"):
        return None
    given = list(arguments(node).values())
    if name == "aten::linear":
        return _Product(given[0], _matrix(given[1], False), given[2])
    if name == "aten::addmm":
        bias, x, weight, beta, alpha = given
        return _Product(x, _matrix(weight, True), bias, alpha, beta)
    if name == "aten::bmm":
        return _product_with_copies(*given)
    return _Product(given[0], _matrix(given[1], True))


def _product_with_copies(x: Value, batch: Value) -> _Product | None:
    """PyTorch's `matmul` may become `bmm`, with the weight expanded to a batch and reshaped."""
    node, sizes = batch.node, set()
    while _name(node) in (*_RESHAPES, "aten::expand", "aten::clone"):
        source, size = list(arguments(node).values())[:2]
        if _name(node) != "aten::clone":
            sizes.add(tuple(size[-2:]))
        if _name(node) == "aten::expand" and len(sizes) == 1:
            return _Product(x, _matrix(source, True), lens=sizes.pop()[::-1])
        node = source.node
    return None


def _matrix(value: Value, is_transposed: bool) -> _Matrix:
    """Look through transposes and widening, so that all who share a weight find the same one."""
    node = value.node
    if node.inputs and (_name(node) in _SAME or is_a(node, FORWARD)):
        return _matrix(node.inputs[0], is_transposed)
    if _swaps_two_axes(node):
        return _matrix(node.inputs[0], not is_transposed)
    if _casts_to_float32(node):
        inner = _matrix(node.inputs[0], is_transposed)
        if _holds_halves(inner.value):
            return replace(inner, is_widened=True)
    return _Matrix(value, is_transposed)


def _casts_to_float32(node: Node) -> bool:
    if _name(node) == "aten::_to_copy":
        return bool(arguments(node)["dtype"] == float32)
    return _name(node) == "Cast" and node.attributes.get("to") == 1


def _holds_halves(value: Value) -> bool:
    node = value.node
    return is_a(node, CONSTANT) and node.attributes["value"].shape.dtype in (float16, bfloat16)


def _swaps_two_axes(node: Node) -> bool:
    """Whether it is a transpose, if its input is a matrix."""
    name = _name(node)
    if name == "Transpose":
        return list(node.attributes.get("perm", [1, 0])) == [1, 0]
    if name == "aten::permute":
        return [axis % 2 for axis in arguments(node)["dims"]] == [1, 0]
    if name == "aten::transpose.int":
        given: dict[str, Any] = arguments(node)
        return bool((given["dim0"] - given["dim1"]) % 2)
    return name == "aten::t"


def _table(node: Node) -> _Matrix | None:
    """The matrix from which the node takes whole rows, if it does."""
    name, given = _name(node), node.arguments
    takes_rows = (
        name == "aten::embedding"
        or (name == "Gather" and node.attributes.get("axis", 0) == 0)
        or (name == "aten::index_select" and arguments(node)["dim"] == 0)
        or (name == "aten::index.Tensor" and len(arguments(node)["indices"]) == 1)
    )
    return _matrix(given[0], False) if takes_rows and given else None
