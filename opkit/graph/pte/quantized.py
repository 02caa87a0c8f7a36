"""ExecuTorch's `quantized_decomposed` operators, as aten nodes. Its kernels compute in float32."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opkit.core.dtypes import float32
from opkit.dispatch.lookup import ops
from opkit.graph.ir.nodes import Value, as_value
from opkit.graph.pte.flatbuffer import Damaged
from opkit.graph.pte.memory import Memory, Operand
from opkit.graph.pte.method import TensorSpec


class _Nodes(NamedTuple):
    """Adds the nodes of one call, whose result is `out`."""

    memory: Memory
    out: TensorSpec

    def call(self, name: str, *args: object, **options: object) -> Value:
        return as_value(self.memory.graph.call(getattr(ops.aten, name), *args, **options))

    def view(self, x: Operand, shape: Sequence[Operand]) -> Value:
        return self.memory.add(ops.aten.view.default, x, shape)

    def real(self, x: Operand) -> Value:
        if isinstance(x, Value):
            return self.call("_to_copy", x, dtype=float32)
        return self.call("scalar_tensor", 0 if x is None else x, dtype=float32)

    def along(self, x: Operand, axis: Operand) -> Operand:
        """One number for each channel, or with no axis for the whole tensor, ready to broadcast."""
        rank = len(self.out.sizes)
        if axis is not None and (not isinstance(axis, int) or not -rank <= axis < rank):
            raise Damaged(f"a tensor of {self.out} is quantized along axis {axis}")
        shape = [] if axis is None else [-1] + [1] * (rank - 1 - axis % rank)
        return self.view(x, shape) if isinstance(x, Value) else x

    def quantize(self, x: Operand, scale: Operand, zero: Operand, *limits: Operand) -> Value:
        scaled = self.call("mul", self.real(x), self.call("reciprocal", self.real(scale)))
        shifted = self.call("add", self.call("round", scaled), self.real(zero))
        wide = self.call("_to_copy", shifted, dtype="float64")  # which holds the limits of an int32
        return self.call("_to_copy", self.call("clamp", wide, *limits), dtype=self.out.dtype)

    def dequantize(self, x: Operand, scale: Operand, zero: Operand) -> Value:
        scaled = self.call("mul", self.call("sub", self.real(x), self.real(zero)), self.real(scale))
        return self.call("_to_copy", scaled, dtype=self.out.dtype)

    def embedding(self, table: Operand, scales: Operand, zeros: Operand, ids: Operand) -> Value:
        """A row has one scale, or one for each of several groups of equal width."""

        def rows(x: Operand, *shape: Operand) -> Operand:
            if x is None:
                return None
            chosen = self.call("index_select", x, 0, flat)
            return self.view(chosen, [count, *shape])

        flat = self.view(ids, [-1])
        count = self.memory.add("sym_size", flat, 0)
        row_scales = rows(scales, -1, 1)
        groups = self.memory.add("sym_size", row_scales, 1)
        found = self.dequantize(rows(table, groups, -1), row_scales, rows(zeros, -1, 1))
        lengths = [self.memory.add("sym_size", ids, a) for a in range(len(self.out.sizes) - 1)]
        return self.view(found, [*lengths, *self.out.sizes[-1:]])


def _quantize(n: _Nodes, args: Sequence[Operand], axis: Operand, *limits: Operand) -> Value:
    return n.quantize(args[0], n.along(args[1], axis), n.along(args[2], axis), *limits)


def _dequantize(n: _Nodes, args: Sequence[Operand], axis: Operand) -> Value:
    return n.dequantize(args[0], n.along(args[1], axis), n.along(args[2], axis))


# By name, how many inputs an operator has at least, and its nodes.
_OPERATORS: dict[str, tuple[int, Callable[[_Nodes, Sequence[Operand]], Value]]] = {
    "quantize_per_tensor": (6, lambda n, a: _quantize(n, a, None, *a[3:5])),
    "quantize_per_channel": (7, lambda n, a: _quantize(n, a, *a[3:6])),
    "quantize_per_token": (6, lambda n, a: n.quantize(*a[:5])),
    "dequantize_per_tensor": (6, lambda n, a: _dequantize(n, a, None)),
    "dequantize_per_channel": (7, lambda n, a: _dequantize(n, a, a[3])),
    "dequantize_per_token": (7, lambda n, a: n.dequantize(*a[:3])),
    "embedding_byte": (6, lambda n, a: n.embedding(a[0], a[1], a[2], a[5])),
}


def add_quantized(
    memory: Memory, name: str, operands: Sequence[Operand], out: TensorSpec
) -> Value | None:
    """The result of the call, or None if it is of no such operator."""
    found = _OPERATORS.get(name.partition(".")[0].removeprefix("quantized_decomposed::"))
    if found is None or "::" not in name or len(operands) < found[0]:
        return None
    return found[1](_Nodes(memory, out), operands)
