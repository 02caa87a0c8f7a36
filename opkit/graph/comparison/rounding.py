"""How far rounding can move a region's result. It is measured, as in stochastic arithmetic.

The region runs again with every rounded number moved one step up or down at random: a 16-bit float
to its neighbour, a quantized code to the next code, and a wider float by the little that another
order of summing would change it. Cancellation, ties and steep functions then show in the result
without any rule for each operator.
"""

import math
import re
from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from opkit.core.dtypes import BYTES, FLOATS, HALVES, Array, DType, float64, int8, int16, uint8
from opkit.core.locks import cached_property
from opkit.graph.comparison.difference import Sample, Tolerance, spacing, widened
from opkit.graph.comparison.recording import NodeFailure, Region, Store
from opkit.graph.comparison.references import Weights, constants_in, weight_key
from opkit.graph.comparison.saturation import SCALE_PLACES, unclipped_codes
from opkit.graph.ir.nodes import CONSTANT, Node, Value, is_a, short_name
from opkit.graph.onnx.table import bodies_of

_SAMPLES = 48  # one in four breaks a tie the other way
# The step of a float32, over its size, where both sides run the same kernel and where they do not.
SAME_KERNEL, OTHER_KERNEL = 2 * 2.0**-23, 16 * 2.0**-23
_FLOAT64 = 1e-3  # of float32's step. Kernels for float64 often hold constants of float32
_FEW = 8  # elements of a tensor that may be a setting, such as an exponent or a scale
_SUMS = re.compile(
    "mm|mv|matmul|conv|linear|dot|einsum|reduce|sum|mean|var|std|prod|norm|softmax|pool|attention"
    "|loss|lstm|gru|rnn|det"
)
_INTERPOLATIONS = re.compile("resize|sampl|roi|grid|dft|stft")  # they round their coordinates
# Runtimes compute these with an error that is small beside 1, and not beside the result.
_SATURATING = re.compile(
    "sigmoid|softplus|(?<!r)elu|mish|silu|swish|glu|lstm|gru|expm1|log1p|logsoftmax"
)
_LINEAR = {
    "dequantizelinear",
    "cast",
    "conv",
    "convtranspose",
    "matmul",
    "gemm",
    "add",
    "sub",
    "mul",
}
_LINEAR |= {"reshape", "flatten", "transpose", "concat", "slice", "split", "pad", "resize"}
_LINEAR |= {"averagepool", "globalaveragepool", "reducemean", "batchnormalization"}


def kind_of(node: Node) -> str:
    """Its operator's name, spelled alike for ONNX and aten."""
    name = node.op_name
    return (short_name(name) if "::" in name else name.rpartition(".")[2]).lower().replace("_", "")


class Rounding:
    """The rounding in one side's region.

    `shared` and `others` are the other side's constants and values.
    What both sides have in the same quantized form is exact, so it is not moved.
    `halved` has the wide constants that were rounded to a 16-bit dtype.
    """

    def __init__(
        self,
        region: Region,
        inputs: Mapping[Value, Array],
        step: float,
        shared: Weights,
        others: Store,
        halved: Mapping[str, DType],
    ) -> None:
        self.region, self.inputs, self._shared = region, inputs, shared
        self._others, self._halved = others.entries, halved
        self._step = step * max(map(self._growth, region.computing), default=1)
        self._rng = np.random.default_rng(0)
        self._signs: Array | None = None  # by a number's bits, where equal numbers move alike
        self._spares_settings = self._is_rough = False
        self.saturated: dict[Node, float] = {}  # quantizers that cut off too much, with the share

    def floor(self, dtype: DType) -> Tolerance:
        """What may differ in the result, whatever the inputs."""
        step = self._step * (_FLOAT64 if dtype == float64 else 1)
        saturates = any(_SATURATING.search(kind_of(n)) for n in self.region.computing)
        return Tolerance(step, step / 4 if saturates else 0.0)

    def samples(self, result: Array) -> Iterator[Sample]:
        """How far each element moves in one run after another."""
        base = widened(np.atleast_1d(result))
        for count in range(_SAMPLES):
            are_alike = count % 3 == 1 and result.dtype in FLOATS
            self._signs = self._random_signs((1 << 16,)) if are_alike else None
            moved = self._run(result.shape)
            if moved is None and not self._spares_settings:
                self._spares_settings = True  # such as Resize's scales, which decide a length
                moved = self._run(result.shape)
            if moved is None:
                yield Sample(np.zeros_like(base))
            else:
                moves = np.abs(widened(np.atleast_1d(moved)) - base)
                yield Sample(np.where(np.isfinite(moves), moves, 0), self._is_rough)

    def shapes(self) -> Iterator[tuple[int, ...]]:
        """The result's shape in one run after another. A tie may decide it, as in NonZero."""
        self._spares_settings = True
        for _ in range(_SAMPLES):
            if (moved := self._run(None)) is not None:
                yield moved.shape

    def _run(self, shape: tuple[int, ...] | None) -> Array | None:
        try:
            moved = self.region.evaluate(self.inputs, self._moved)
        except NodeFailure:
            return None
        return moved if shape in (None, moved.shape) else None

    def _growth(self, node: Node) -> float:
        """Errors grow with the root of a sum's length, and with the size of a coordinate."""
        run, kind = self.region.run, kind_of(node)
        is_sum, is_interpolation = _SUMS.search(kind), _INTERPOLATIONS.search(kind)
        if not (is_sum or is_interpolation):
            return 4 if bodies_of(node) else 1
        results, length = max(1, math.prod(run.entry(node.outputs[0]).shape)), 1
        for value in node.inputs:
            shape = run.entry(value).shape
            filters = math.prod(shape[1:]) if value in run.static else 1
            length = max(length, *shape, filters, math.prod(shape) // results)
        return max(1, length / 8 if is_interpolation else math.sqrt(length) / 16)

    def _random_signs(self, shape: tuple[int, ...]) -> Array:
        count = math.prod(shape)
        bits = np.unpackbits(np.frombuffer(self._rng.bytes(count // 8 + 1), uint8), count=count)
        return np.asarray((bits.view(int8) * 2 - 1).reshape(shape))

    def _directions(self, array: Array, may_move_alike: bool) -> Array:
        """Equal numbers round alike, so that their errors add up. Every third sample has that."""
        if self._signs is None or not may_move_alike:
            return self._random_signs(array.shape)
        return np.asarray(self._signs[array.view(f"u{array.dtype.itemsize}")])

    def _moved(self, value: Value, array: Array) -> Array:
        if array.dtype in FLOATS and not self._is_setting(value, array):
            moved = self._moved_floats(value, array)
        elif self._may_be_codes(value, array.dtype) and self._is_codes(value, array):
            moved = self._moved_codes(value, array)
        else:
            return array
        result = np.empty_like(array)  # in the same layout, on which a lowered graph counts
        result[...] = moved
        return result

    def _is_setting(self, value: Value, array: Array) -> bool:
        """A constant such as 2 or 0.5 is exact, and a power of 2.000001 would be NaN."""
        if array.size > _FEW or value in self.region.ends:
            return False
        is_round = value in self.region.run.static and not (widened(array) * 8 % 1).any()
        return is_round or self._spares_settings

    def _moved_floats(self, value: Value, array: Array) -> Array:
        wide, rounded_to = widened(array), self._halved.get(value.name, array.dtype)
        step = self._step * (_FLOAT64 if array.dtype == float64 else 1)
        steps = np.abs(wide) * step
        if rounded_to in HALVES:
            steps = np.maximum(steps, spacing(wide, rounded_to))
        if inner := self._inner_rounding(value.node):
            steps = steps + inner * np.sqrt(np.mean(np.square(wide[np.isfinite(wide)])))
        most = float(ml_dtypes.finfo(array.dtype).max)
        moved = np.clip(wide + steps * self._directions(array, array.dtype in HALVES), -most, most)
        return np.where(np.isfinite(wide), moved, wide)

    def _inner_rounding(self, node: Node) -> float:
        """A subgraph runs whole, so its own rounding is a guess: a share of its results' size."""
        if not bodies_of(node) or node not in self.region.computing:
            return 0.0
        inner = [*constants_in([node]), *(v.node for v in node.inputs if is_a(v.node, CONSTANT))]
        found = 0.0
        for each in (each for each in inner if weight_key(each) not in self._shared):
            shape = each.attributes["value"].shape
            if shape.dtype in HALVES:
                found = max(found, 8 * float(ml_dtypes.finfo(shape.dtype).eps))
            elif shape.dtype in BYTES and math.prod(shape.dims) > _FEW:
                found = 0.25
        return found

    def _may_be_codes(self, value: Value, dtype: DType) -> bool:
        readers = map(kind_of, self.region.run.users[value])
        return dtype in BYTES or (dtype == int16 and "dequantizelinear" in readers)

    def _is_codes(self, value: Value, array: Array) -> bool:
        """Whether floats were rounded to make these codes, in a way that the other side lacks."""
        node, run = value.node, self.region.run
        if value in self.inputs:
            return False
        if not is_a(node, CONSTANT):
            is_from_floats = any(run.entry(each).dtype in FLOATS for each in node.inputs)
            is_shared = self._others.get(value.name) == run.values.entries[value.name]
            is_exact = is_shared and value in self.region.ends
            return is_from_floats and value is node.outputs[0] and not is_exact
        # Later arguments are zero points, but for the weights of QLinearConv and its kin.
        is_operand = any(
            value in user.arguments[:2] + user.arguments[3:4] * kind_of(user).startswith("q")
            for user in run.users[value]
        )
        is_mask = array.size < 2 or (array.min() >= 0 and array.max() <= 1)
        return is_operand and not is_mask and weight_key(node) not in self._shared

    def _moved_codes(self, value: Value, array: Array) -> Array:
        bits = min(_bits(user) for user in self.region.run.users[value])
        if bits < 8:
            fields = [(array >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
            parts = [self._next_codes(field, 0, 2**bits - 1, False) for field in fields]
            return np.asarray(sum(part << place * bits for place, part in enumerate(parts)))
        (low, high), is_weight = self._ends(value), value in self.region.run.static
        moved = self._next_codes(array, low, high, not is_weight)
        if not is_weight and self._is_quantized_alike(value, array):
            for end, inwards in ((low, 1), (high, -1)):
                if (cut := self._cut_off(value, end, inwards)).any():
                    self._is_rough |= not self._is_linear_after(value)
                    moved = np.clip(moved + 2 * inwards * cut, low, high)
        return moved

    def _ends(self, codes: Value) -> tuple[int, int]:
        """The least and the greatest code. A byte may hold one of 4 bits."""
        run = self.region.run
        info = ml_dtypes.iinfo(run.graph._signature.narrow.get(codes.name, run.entry(codes).dtype))
        return int(info.min), int(info.max)

    def _is_quantized_alike(self, value: Value, array: Array) -> bool:
        """Whether a quantizer made it, in the shape that it has when nothing is moved."""
        return value in self._unclipped and self._unclipped[value].shape == array.shape

    def _cut_off(self, value: Value, end: int, inwards: int) -> Array:
        """By how many codes each number lies beyond that end, if only a few outliers do."""
        excess = (end - self._unclipped[value]) * inwards
        is_cut = excess >= 2
        count = np.count_nonzero(is_cut)
        if count <= 2 + excess.size // 50:
            return np.asarray(excess * is_cut)
        self.saturated[value.node] = max(self.saturated.get(value.node, 0), count / excess.size)
        return np.zeros(excess.shape, excess.dtype)

    def _is_linear_after(self, start: Value) -> bool:
        """Whether a move inwards, which codes can make, shows what a move outwards would do."""
        reached = {start}
        for node in self.region.computing:
            if not reached.isdisjoint(node.inputs):
                if kind_of(node) not in _LINEAR:
                    return False
                reached.update(node.outputs)
        return True

    @cached_property
    def _unclipped(self) -> dict[Value, Array]:
        """For each quantizer's result, its codes before they are cut off."""
        known = (node for node in self.region.computing if kind_of(node) in SCALE_PLACES)
        # QGemm may give floats.
        nodes = [n for n in known if self.region.run.entry(n.outputs[0]).dtype not in FLOATS]
        if not nodes:
            return {}
        wanted, arrays = {value for node in nodes for value in node.inputs}, dict[Value, Array]()
        self.region.evaluate(
            self.inputs, lambda v, x: arrays.setdefault(v, x) if v in wanted else x
        )
        results = (node.outputs[0] for node in nodes)
        return {
            v: unclipped_codes(v.node, SCALE_PLACES[kind_of(v.node)], self._ends(v), arrays)
            for v in results
        }

    def _next_codes(self, codes: Array, low: int, high: int, may_move_alike: bool) -> Array:
        """A code at an end may stay, since two that always moved inwards could always cancel."""
        moved = codes.astype(np.int32) + self._directions(codes, may_move_alike)
        return np.asarray(np.clip(moved, low, high))


def _bits(user: Node) -> int:
    """How many bits each code has, in the bytes that this node reads."""
    if kind_of(user) != "matmulnbits":
        return 8
    is_aten = "::" in user.op_name and len(user.arguments) > 5
    return int(user.arguments[5] if is_aten else user.attributes.get("bits", 4))
