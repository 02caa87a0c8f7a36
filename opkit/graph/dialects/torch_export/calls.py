"""A call of a PyTorch operator: what it writes to, and whether opkit can take it as it is."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from opkit.core import dtypes
from opkit.core.errors import ArgumentError, DTypeError
from opkit.dispatch.operator import Operator
from opkit.graph.dialects.torch_export.aliasing import Example, Variable
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.ir.nodes import substituted

# These write to their running statistics if this argument is true, though their schemas do not say.
_HIDDEN_WRITES = {
    **dict.fromkeys(("batch_norm", "native_batch_norm", "_batch_norm_impl_index"), "training"),
    "instance_norm": "use_input_stats",
}
# These change a tensor's shape or flags in place. Export makes all later calls read their result.
IN_PLACE_VIEWS = {
    "detach_": "detach",
    "requires_grad_": "alias",
    "transpose_": "transpose.int",
    **{f"{n}_": n for n in ("t", "squeeze", "unsqueeze", "swapaxes", "swapdims", "as_strided")},
}
_SPLITS = ("split", "chunk")  # how many results they have depends on a length
_TENSOR = FakeTensor((), dtypes.float32)


class Call(NamedTuple):
    """A call of one of PyTorch's operators, with variables for its tensors and symbolic numbers."""

    op: OpOverload
    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """Without the overload, and without the namespace if that is aten."""
        return str(self.op._schema.name.removeprefix("aten::"))

    @property
    def operands(self) -> list[Variable]:
        return variables_in([self.args, self.kwargs])

    @property
    def written(self) -> list[Variable]:
        """The operands that it writes to."""
        return variables_in([*map(self.argument, self.written_names)])

    @property
    def written_names(self) -> list[str]:
        schema = self.op._schema
        if schema.is_mutable:
            return [each.name for each in schema.arguments if each.is_write]
        if self.name in _HIDDEN_WRITES and self.argument(_HIDDEN_WRITES[self.name]):
            return [n for n in ("running_mean", "running_var") if self.argument(n) is not None]
        return []

    def argument(self, name: str) -> Any:
        """None if the operator has none of that name."""
        for place, each in enumerate(self.op._schema.arguments):
            if each.name == name:
                is_positional = place < len(self.args)
                return (
                    self.args[place] if is_positional else self.kwargs.get(name, each.default_value)
                )
        return None

    def with_operands(self, operands: list[Any]) -> "Call":
        remaining = iter(operands)
        given = substituted([self.args, self.kwargs], Variable, lambda _: next(remaining))
        return Call(self.op, *given)


def variables_in(item: object) -> list[Variable]:
    found: list[Variable] = []
    substituted(item, Variable, found.append)
    return found


def plain(item: Any, replace: Callable[[Variable], object] = Variable.read) -> Any:
    """Arguments as opkit's operators take them."""
    if isinstance(item, Variable):
        return replace(item)
    if isinstance(item, list | tuple):
        return [plain(part, replace) for part in item]
    if isinstance(item, dict):
        return {name: plain(part, replace) for name, part in item.items()}
    if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
        return str(item).removeprefix("torch.").removesuffix("_format")
    return "cpu" if isinstance(item, torch.device) else item


def listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def returned(call: Call, results: Any) -> Any:
    """An in-place or `out=` call returns the very tensors that it wrote to."""
    schema = call.op._schema
    names = {frozenset(a.alias_info.before_set): a.name for a in schema.arguments if a.alias_info}
    sets = [each.alias_info and frozenset(each.alias_info.before_set) for each in schema.returns]
    if not any(sets):
        return results
    pairs = zip(sets, listed(results), strict=True)
    found = [call.argument(names[alias]) if alias in names else result for alias, result in pairs]
    return found if isinstance(results, list) else found[0]


def resize_outs(call: Call, example: Example) -> None:
    """An `out=` argument takes its result's shape. Its old elements are never read."""
    outs = [call.argument(each.name) for each in call.op._schema.arguments if each.is_out]
    for out, result in zip(outs, listed(example), strict=False):
        if isinstance(out, Variable) and isinstance(result, torch.Tensor) and not out.view:
            out.example = result


def as_view(call: Call) -> Call:
    name, _, overload = IN_PLACE_VIEWS[call.name].partition(".")
    op = getattr(getattr(torch.ops.aten, name), overload or call.op._overloadname)
    return Call(op, call.args[:1], {}) if name == "alias" else call._replace(op=op)


def portable(call: Call, example: Example) -> Call:
    """The call without what it says or assumes about the machine that exported it."""
    op, args, kwargs = call
    if op is torch.ops.aten.to.device:
        op, args = torch.ops.aten.to.dtype, [args[0], *args[2:]]
    elif "device" in kwargs and op.namespace == "aten":
        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
        is_default = kwargs.get("dtype") is None and isinstance(example, torch.Tensor)
        if is_default and example.is_floating_point() and example.dtype != torch.float32:
            kwargs["dtype"] = example.dtype  # it may come from torch.set_default_dtype
    return Call(op, args, kwargs)


def squeezed_axes(call: Call) -> list[int] | None:
    """The axes that a squeeze names, if the length of one of them is symbolic."""
    shape, dim = call.args[0].example.shape, call.argument("dim")
    axes = list(range(len(shape))) if dim is None else listed(dim)
    return axes if shape and not all(isinstance(shape[axis], int) for axis in axes) else None


def why_not_whole(ours: Operator, call: Call) -> str | None:
    """Why opkit's operator of the same name cannot be the call's node, if that is so."""
    if call.written_names or ours.schema.is_mutable:
        return f"{ours.name} writes to an argument, and opkit has no functional form of it."
    if not ours.schema.returns or any(r.type.leaf.kind != "Tensor" for r in ours.schema.returns):
        return f"{ours.name} does not return tensors, as a node must."
    if call.name in _SPLITS and ours.schema.overload_name != "sizes":
        length = call.args[0].example.shape[call.argument("dim")]
        if not isinstance(length, int) or call.operands[1:]:
            return f"the number of results of {ours.name} depends on a length."
    try:
        ours.binder.bind(*plain([call.args, call.kwargs], _placeholder))
    except ArgumentError as error:
        return f"opkit's {str(error).splitlines()[0]}"
    return None


def _placeholder(operand: Variable) -> object:
    """Something of the same type, for testing a call against a schema."""
    if isinstance(operand.example, torch.Tensor):
        return _TENSOR
    return 1.0 if isinstance(operand.example, float | torch.SymFloat) else 1


def has_no_elements(weight: torch.Tensor) -> bool:
    return weight.is_meta or isinstance(weight, torch._subclasses.FakeTensor)


def why_not_held(tensor: torch.Tensor) -> str | None:
    """Why a weight cannot be a constant, if that is so."""
    if torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor):
        return f"opkit cannot hold a {type(tensor).__name__}."
    return why_foreign([tensor])


def why_foreign(examples: Iterable[Example]) -> str | None:
    """Why opkit has no such tensors, if that is so."""
    for example in (each for each in examples if isinstance(each, torch.Tensor)):
        if example.is_nested or example.layout != torch.strided:
            return "opkit has no sparse or nested tensors."
        if not _has_dtype(example.dtype):
            return f"opkit has no dtype {plain(example.dtype)}."
    return None


@functools.cache
def _has_dtype(dtype: torch.dtype) -> bool:
    try:
        dtypes.tensor_dtype(plain(dtype))
    except DTypeError:
        return False
    return True
