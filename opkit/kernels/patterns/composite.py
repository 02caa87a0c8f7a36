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
from opkit.dispatch.operator import Operator
from opkit.dispatch.table import EXPLICIT
from opkit.kernels.patterns.definition import Definition, Plan
from opkit.kernels.patterns.outputs import Destination, OutDtype, common_device
from opkit.kernels.patterns.overloads import out_schema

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
        args = [given.get(a.name, a.default) for a in self.schema.arguments]
        try:
            store(self.body(args), outs, self.out_dtype)
        except OpkitError as error:
            raise error.within(op.name) from None
        returned = tuple(outs.values())[: len(op.schema.returns)]
        return returned[0] if len(returned) == 1 else returned or None

    def explain(self, key: str, stack: Stack) -> Reasons:
        return Reasons("the operators in its body decide")


def store(results: Any, outs: Mapping[str, Any], policy: OutDtype = "exact") -> None:
    """Copy results into `outs` under the `out=` contract. A result that is None is left out."""
    targets = _one_by_one(outs)
    values: Sequence[Tensor | None] = results if isinstance(results, list | tuple) else [results]
    if len(values) != len(targets):
        raise ShapeError(f"there are {len(values)} results, but {len(targets)} tensors for them.")
    pairs = {n: value for n, value in zip(targets, values, strict=True) if value is not None}
    targets = {name: targets[name] for name in pairs}
    sources = [("the result", value) for value in pairs.values()]
    common_device([*sources, *targets.items()], ["the result", *targets])
    to = Destination(targets, [value.descriptor for value in pairs.values()], policy)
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
    tags: Iterable[Tag] = (),
) -> Callable[[Body], Body]:
    """Decorate a function over operators to define an operator. It names the arguments it wants.

    It returns new, dense tensors: one, a tuple, or a list where the schema returns `Tensor[]`.
    """

    def define(body: Body) -> Body:
        definition = Composite(schema, body, out_dtype, tags)
        with library.all_or_nothing():
            op = derive(library, definition.schema, definition)
            impl_derived(library, op, definition.functional)
            if out is not None:
                op = derive(library, out_schema(definition.schema, out), definition)
                impl_derived(library, op, definition.into_out, EXPLICIT)
        return body

    return define
