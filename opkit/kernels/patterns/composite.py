"""The composite pattern: an operator written over other operators.

It needs no rules, Meta kernel or gradient of its own, and it runs wherever they do.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from opkit.core.errors import OpkitError, ShapeError
from opkit.core.keys import KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack, tensors_in
from opkit.dispatch.definition import Reasons, Tag
from opkit.dispatch.library import Library, derive, impl_derived
from opkit.dispatch.lookup import ops
from opkit.dispatch.nested import on_tensors
from opkit.dispatch.operator import Operator
from opkit.dispatch.table import EXPLICIT
from opkit.kernels.patterns.definition import Definition, Plan
from opkit.kernels.patterns.outputs import Destination, OutDtype, common_device
from opkit.kernels.patterns.overloads import in_place_schema, out_schema

Body = TypeVar("Body", bound=Callable[..., Any])


class Composite(Definition[Plan]):
    returns_lists = True

    def __init__(
        self, schema: str, body: Callable[..., Any], out_dtype: OutDtype, tags: Iterable[Tag]
    ) -> None:
        super().__init__(schema, None, tags)
        self.body = self.by_name(body, "body")
        self.out_dtype = out_dtype

    def functional(self, op: Operator, keys: KeySet, stack: Stack) -> Any:
        try:
            return self.body(stack)
        except OpkitError as error:
            raise error.within(op.name) from None

    def into_out(self, op: Operator, keys: KeySet, stack: Stack) -> Any:
        """Compute the results apart and copy them in, which is right whatever `out` overlaps."""
        given = {a.name: value for a, value in zip(op.schema.arguments, stack, strict=True)}
        outs = {a.name: given[a.name] for a in op.schema.arguments if a.type.is_written}
        if self.out_dtype == "accumulator":  # `out` speaks for `dtype` and `device`
            (out,) = outs.values()
            given |= {
                "dtype": out.dtype if given.get("dtype") is None else given["dtype"],
                "device": out.device,
            }
        args = [given.get(a.name, a.default) for a in self.schema.arguments]
        try:
            store(self.body(args), outs, self.out_dtype)
        except OpkitError as error:
            raise error.within(op.name) from None
        returned = tuple(outs.values())[: len(op.schema.returns)]
        return returned[0] if len(returned) == 1 else returned or None

    def in_place(self, op: Operator, keys: KeySet, stack: Stack) -> Tensor:
        """Compute the result apart, and copy it into the first argument."""
        target: Tensor = stack[0]
        args = list(stack)
        if any(each.requires_grad for each in tensors_in(stack)):  # backward may read old values
            args = on_tensors(lambda x: x.clone() if x.storage is target.storage else x, args)
        try:
            store(self.body(args), {self.names[0]: target}, self.out_dtype, in_place=True)
        except OpkitError as error:
            raise error.within(op.name) from None
        return target

    def explain(self, key: str, stack: Stack) -> Reasons:
        return Reasons("the operators in its body decide")


def store(
    results: Any, outs: Mapping[str, Any], policy: OutDtype = "exact", in_place: bool = False
) -> None:
    """Copy results into `outs` under the `out=` contract. A result that is None is left out."""
    targets = _one_by_one(outs)
    values: Sequence[Tensor | None] = results if isinstance(results, list | tuple) else [results]
    if len(values) != len(targets):
        raise ShapeError(f"there are {len(values)} results, but {len(targets)} tensors for them.")
    pairs = {n: value for n, value in zip(targets, values, strict=True) if value is not None}
    targets = {name: targets[name] for name in pairs}
    sources = [("the result", value) for value in pairs.values()]
    common_device([*sources, *targets.items()], ["the result", *targets])
    to = Destination(targets, [value.descriptor for value in pairs.values()], policy, in_place)
    to.store([*pairs.values()], ops.aten.copy_)  # through the dispatcher, as its body's calls went


def _one_by_one(outs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        name if isinstance(value, Tensor) else f"{name}[{place}]": tensor
        for name, value in outs.items()
        for place, tensor in enumerate(tensors_in(value))
    }


def composite(
    library: Library,
    schema: str,
    *,
    out: str | None = "out",
    out_dtype: OutDtype = "exact",
    in_place: bool | str = False,
    tags: Iterable[Tag] = (),
) -> Callable[[Body], Body]:
    """Decorate a function over operators to define an operator. It names the arguments it wants.

    It returns one tensor, a tuple, or a list where the schema returns `Tensor[]`. They are new and
    dense, unless the schema marks them as views.
    """

    def define(body: Body) -> Body:
        definition = Composite(schema, body, out_dtype, tags)
        with library.all_or_nothing():
            op = derive(library, definition.schema, definition)
            impl_derived(library, op, definition.functional)
            if out is not None:
                op = derive(library, out_schema(definition.schema, out), definition)
                impl_derived(library, op, definition.into_out, EXPLICIT)
            if in_place:
                op = derive(library, in_place_schema(definition.schema, in_place), definition)
                impl_derived(library, op, definition.in_place)
        return body

    return define
