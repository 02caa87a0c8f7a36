"""Factory operators. With no tensor to dispatch on, BackendSelect routes them by `device`."""

from collections.abc import Callable, Iterable
from functools import partial

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import known, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array, DType
from opkit.core.errors import InvalidValueError
from opkit.core.layouts import dense_strides, format_order
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.definition import Tag
from opkit.kernels import PROMOTE, DtypeRule, composite, general
from opkit.kernels.aten import ConcreteDescriptor, Scalar, function_only, library
from opkit.kernels.aten.copy.copy import FORMAT, LIKE_SELF, OPTIONS, add_fill, filled, same_shape
from opkit.kernels.patterns.computation import Computation
from opkit.kernels.patterns.definition import Plan
from opkit.kernels.patterns.ordering import requested_order
from opkit.kernels.patterns.overloads import register
from opkit.kernels.typed import aten

INT64_OPTIONS = OPTIONS.replace("dtype=None", "dtype=4")  # 4 is int64 in PyTorch's enum


def _sized(size: list[Dim]) -> Shape:
    return tuple(size)


def factory(
    name: str,
    arguments: str,
    cuda: Callable[..., None] | None = None,
    out: str | None = "out",
    dtype: DtypeRule = PROMOTE,
    shape: Callable[..., Shape] = _sized,
    optimized: Callable[..., None] | None = None,
    options: str = OPTIONS,
    tags: Iterable[Tag] = (),
) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Define a factory. Its `out=` overload takes the dtype and the device from `out`."""
    schema = f"{name}({arguments}, *, {options}) -> Tensor"
    out = out and f"{name.partition('.')[0]}.{out}({arguments}, *, Tensor(a!) out) -> Tensor(a!)"
    return general(
        library,
        schema,
        dtype,
        shape,
        out=out,
        out_dtype="accumulator",
        cuda=cuda,
        optimized=optimized,
        tags=tags,
    )


def _specialize_full(schedule: Schedule, strided_out: Buffer, fill_value: Scalar = 0) -> None:
    add_fill(schedule, strided_out, fill_value, "fill_value")


def _specialize_ones(schedule: Schedule, strided_out: Buffer) -> None:
    _specialize_full(schedule, strided_out, 1)


@factory("full", "SymInt[] size, Scalar fill_value", _specialize_full, optimized=_specialize_full)
@factory("zeros", "SymInt[] size", _specialize_full, optimized=_specialize_full)
def full(result: ConcreteDescriptor, fill_value: Scalar = 0) -> Array:
    return filled(fill_value, result, "fill_value")


@factory("ones", "SymInt[] size", _specialize_ones, optimized=_specialize_ones)
def ones(result: ConcreteDescriptor) -> Array:
    return filled(1, result, "value")


@factory(
    "scalar_tensor",
    "Scalar s",
    lambda schedule, s, out: add_fill(schedule, out, s, "s"),
    dtype=DtypeRule(operands=()),
    shape=lambda: (),
)
def scalar_tensor(s: Scalar, result: ConcreteDescriptor) -> Array:
    """Unlike `full`, it gives float32 whatever kind of number it gets."""
    return filled(s, result, "s")


@general(
    library,
    f"full_like(Tensor self, Scalar fill_value, *, {OPTIONS}, {FORMAT}) -> Tensor",
    LIKE_SELF,
    same_shape,
    order=lambda self, memory_format: requested_order(self, memory_format),
    out=f"full_like.out(Tensor self, Scalar fill_value, *, {FORMAT}, Tensor(a!) out) -> Tensor(a!)",
    out_dtype="accumulator",
    crosses_devices=True,
    grad={},
    cuda=_specialize_full,
    optimized=_specialize_full,
)
def full_like(fill_value: Scalar, result: ConcreteDescriptor) -> Array:
    return filled(fill_value, result, "fill_value")


class _Empty(Computation[Plan]):
    """It launches nothing, since storing an array would touch every page of the new memory."""

    out_dtype = "accumulator"
    has_cuda = True

    def __init__(self, schema: str, strides: Callable[..., Shape]) -> None:
        super().__init__(schema, None, [Tag.uninitialized])
        self.strides = self.by_name(strides, "stride rule")

    def rule(self, values: Stack) -> Plan:
        dtype, why = PROMOTE.common(self.schema, values)
        return Plan((TensorDescriptor(dtype, values[0], strides=self.strides(values)),), dtype, why)

    def operand_places(self, library: str, plan: Plan, args: Stack) -> list[int]:
        return []

    def add_launches(
        self, library: str, schedule: Schedule, plan: Plan, args: Stack, outs: list[Buffer]
    ) -> None:
        pass

    def check_out(self, args: Stack) -> None:
        if args[-1] is not None:
            raise InvalidValueError("'memory_format' must be None when 'out' is given.")


def _in_format(size: list[Dim], memory_format: str | None) -> Shape:
    return dense_strides(tuple(size), format_order(memory_format or "contiguous", len(size)))


def _in_order(size: list[Dim], physical_layout: list[int]) -> Shape:
    require(
        sorted(physical_layout) == [*range(len(size))],
        f"'physical_layout' must name each of the {len(size)} axes once, found {physical_layout}.",
    )
    return dense_strides(tuple(size), physical_layout)


def _as_given(stride: list[Dim]) -> Shape:
    if any(known(step < 0) for step in stride):
        raise InvalidValueError(f"'stride' must not be negative, as in PyTorch; found {stride}.")
    return tuple(stride)


register(
    library,
    _Empty(f"empty.memory_format(SymInt[] size, *, {OPTIONS}, {FORMAT}) -> Tensor", _in_format),
    out=f"empty.out(SymInt[] size, *, {FORMAT}, Tensor(a!) out) -> Tensor(a!)",
    in_place=False,
)
for _schema, _strides in (
    (f"empty_permuted(SymInt[] size, int[] physical_layout, *, {OPTIONS}) -> Tensor", _in_order),
    (f"empty_strided(SymInt[] size, SymInt[] stride, *, {OPTIONS}) -> Tensor", _as_given),
):
    register(library, _Empty(_schema, _strides), out=None, in_place=False)


def _like(
    self: Tensor, dtype: DType | None, device: str | None, pin_memory: bool | None
) -> dict[str, object]:
    """A factory's options, with those of `self` where the call names none."""
    dtype = self.dtype if dtype is None else dtype
    return {"dtype": dtype, "device": device or self.device, "pin_memory": pin_memory}


@composite(
    library,
    f"empty_like(Tensor self, *, {OPTIONS}, {FORMAT}) -> Tensor",
    out=None,
    tags=[Tag.uninitialized],
)
def empty_like(
    self: Tensor,
    dtype: DType | None,
    device: str | None,
    pin_memory: bool | None,
    memory_format: str | None,
) -> Tensor:
    order = requested_order(self.descriptor, memory_format)
    return aten.empty_permuted(self.shape, order, **_like(self, dtype, device, pin_memory))


def _filled_like(
    value: int,
    self: Tensor,
    dtype: DType | None,
    device: str | None,
    pin_memory: bool | None,
    memory_format: str | None,
) -> Tensor:
    options = _like(self, dtype, device, pin_memory)
    return aten.full_like(self, value, memory_format=memory_format, **options)


def _new(
    name: str,
    self: Tensor,
    size: list[Dim],
    dtype: DType | None,
    device: str | None,
    pin_memory: bool | None,
    fill_value: Scalar | None = None,
) -> Tensor:
    """Call the factory `name`, with the dtype and the device of `self`."""
    args = [size] if fill_value is None else [size, fill_value]
    made: Tensor = getattr(aten, name)(*args, **_like(self, dtype, device, pin_memory))
    return made


for _name, _value in (("zeros", 0), ("ones", 1)):
    _schema = f"{_name}_like(Tensor self, *, {OPTIONS}, {FORMAT}) -> Tensor"
    composite(library, _schema, out=None)(partial(_filled_like, _value))

for _name in ("zeros", "ones", "full", "empty"):
    _fill = ", Scalar fill_value" if _name == "full" else ""
    _schema = f"new_{_name}(Tensor self, SymInt[] size{_fill}, *, {OPTIONS}) -> Tensor"
    _tags = [Tag.uninitialized] if _name == "empty" else []
    composite(library, _schema, out=None, tags=_tags)(partial(_new, _name))


function_only("empty_like full_like ones_like zeros_like")
