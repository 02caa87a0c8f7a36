"""The alias pattern: another name for an operator, as `multiply` is for `mul`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opkit.core.errors import OpkitError
from opkit.core.keys import KeySet
from opkit.dispatch import sites
from opkit.dispatch.binding import Stack
from opkit.dispatch.definition import Reasons, Tag
from opkit.dispatch.library import Library, derive, impl_derived
from opkit.dispatch.operator import Operator


class Alias:
    """Its overloads call those of another definition, with the same arguments."""

    def __init__(self, tags: frozenset[Tag]) -> None:
        self.site = sites.caller(__package__)
        self.tags = tags - {Tag.pointwise, Tag.reduction, Tag.view}  # it follows no such pattern
        self.targets: dict[str, Operator] = {}  # by the alias's full name

    def forward(self, op: Operator, keys: KeySet, stack: Stack) -> Any:
        target = self.targets[op.name]
        try:
            return target.dispatch(target.binder, stack)
        except OpkitError as error:
            raise error.within(op.name) from None

    def explain(self, key: str, stack: Stack) -> Reasons:
        return Reasons("the operator that it stands for decides")


def alias(library: Library, targets: Mapping[str, Operator], takes_numbers: bool = True) -> None:
    """Define each overload, such as "multiply.Tensor", with the schema of its target.

    Without `takes_numbers` it refuses a number for a Tensor, even if its target takes one.
    """
    definitions: dict[object, Alias] = {}
    for name, target in targets.items():
        if target.definition not in definitions:
            definitions[target.definition] = Alias(target.tags)
        definition = definitions[target.definition]
        base, _, overload = name.partition(".")
        schema = replace(target.schema, name=base, overload_name=overload)
        op = derive(library, schema, definition, takes_numbers and target.binder.numbers_as_tensors)
        definition.targets[op.name] = target
        impl_derived(library, op, definition.forward)
