"""The node of an operator: its `grad=` formulas, and just the values that they ask for."""

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from opkit.core.dtypes import FLOATS
from opkit.core.errors import OpkitError
from opkit.core.tensor import Tensor, untracked
from opkit.dispatch.binding import Stack
from opkit.dispatch.lookup import ops
from opkit.dispatch.nested import Path, located, mapped, on_tensors, part_at
from opkit.dispatch.schema import Schema
from opkit.dispatch.tracing import summary
from opkit.kernels.patterns.definition import ByName
from opkit.kernels.patterns.gradients import AsStored, wide
from opkit.transforms.autograd.engine import fitted
from opkit.transforms.autograd.grad_mode import recording
from opkit.transforms.autograd.nodes import AutogradError, Edge, History, Node, edge_to
from opkit.transforms.autograd.views import edge_of

# By the place of an argument. Each is called with the arguments, their shapes, result and grad,
# and then with each result alone.
Formulas: TypeAlias = Mapping[int, ByName[Any]]


class Input(NamedTuple):
    """A tensor argument of a call. Its path starts with the argument's place."""

    path: Path
    edge: Edge | None

    def name(self, schema: Schema) -> str:
        place, *indices = self.path
        return schema.arguments[place].name + "".join(f"[{index!r}]" for index in indices)


class Saved:
    """A tensor that a formula will read, and the version that it must still have then."""

    __slots__ = ("data", "edge", "original", "output", "version")

    def __init__(self, tensor: Tensor, edge: Edge | None = None, output: int | None = None) -> None:
        self.data = untracked(tensor)
        self.original = weakref.ref(tensor)  # a mode may know a tensor by its identity
        self.version = tensor.storage.version
        self.edge = edge
        self.output = output  # a result's edge leads to the node that holds this: a cycle


def _widened(values: list[object], grad_place: int) -> list[object]:
    """A formula's values, with 16-bit floats in float32 if it reads a saved float.

    One that does not only moves `grad` about or sums it, and kernels sum in float32 by themselves.
    """
    saved = located([value for place, value in enumerate(values) if place != grad_place])
    if not any(tensor.dtype in FLOATS for _, tensor in saved):
        return values
    return [on_tensors(wide, value) for value in values]


class OperatorNode(Node):
    """It is made before the call, since an in-place call overwrites what it has to save."""

    def __init__(self, schema: Schema, formulas: Formulas | None, inputs: list[Input]) -> None:
        super().__init__([each.edge for each in inputs])
        self.schema = schema
        self.formulas = formulas
        self.inputs = inputs
        self.values: dict[int, Any] = {}  # by place among the values that formulas choose from
        self.outputs: Any = None  # the result, with a number for each tensor
        self.holds_tensors = False
        self.asked = {
            place
            for each in inputs
            if each.edge and formulas and each.path[0] in formulas
            for place in formulas[each.path[0]].places.values()
        }

    def name(self) -> str:
        words = self.schema.name.partition("::")[2].split("_")
        return "".join(word.capitalize() for word in words) + "Backward"

    def save_arguments(self, stack: Stack, overwritten: Sequence[int]) -> None:
        count = len(stack)
        for place in self.asked:
            if place < count:
                save = self._save_copy if place in overwritten else self._save
                self.values[place] = on_tensors(save, stack[place])
            elif place < 2 * count:
                self.values[place] = on_tensors(lambda tensor: tensor.shape, stack[place - count])

    def save_result(self, result: Any) -> None:
        tensors: list[Tensor] = []

        def number(item: Any) -> int | None:
            if not isinstance(item, Tensor):
                return None
            tensors.append(item)
            return len(tensors) - 1

        self.outputs = mapped(number, result)
        if (place := 2 * len(self.schema.arguments)) in self.asked:
            saved = (Saved(tensor, output=output) for output, tensor in enumerate(tensors))
            self.values[place] = on_tensors(lambda _: next(saved), result)
            self.holds_tensors = True
        for output, tensor in enumerate(tensors):
            if place + 2 + output in self.asked:
                self.values[place + 2 + output] = Saved(tensor, output=output)
                self.holds_tensors = True

    def _save(self, tensor: Tensor) -> Saved:
        self.holds_tensors = True
        return Saved(tensor, edge_of(tensor))

    def _save_copy(self, tensor: Tensor) -> Saved:
        self.holds_tensors = True
        return Saved(ops.aten.clone(tensor), edge_of(tensor))

    def release(self) -> None:
        if self.holds_tensors:
            self.values.clear()

    def backward(self, grads: dict[int, Tensor], wanted: list[bool]) -> list[Tensor | None]:
        if self.holds_tensors and not self.values:
            raise AutogradError(
                f"{self.schema.full_name}: an earlier backward pass has freed the tensors that its "
                "gradient needs.\nGive that one retain_graph=True, or run the forward pass again."
            )
        arguments = {each.path[0]: each for each in itertools.compress(self.inputs, wanted)}
        found = {place: self._apply(each, grads) for place, each in arguments.items()}
        return [
            self._part(each, found[each.path[0]]) if is_wanted else None
            for each, is_wanted in zip(self.inputs, wanted, strict=True)
        ]

    def _apply(self, argument: Input, grads: dict[int, Tensor]) -> Any:
        if self.formulas == {}:
            return None
        formula = (self.formulas or {}).get(argument.path[0])
        if formula is None:
            raise self._no_formula(argument)
        count = len(self.schema.arguments)
        values: list[Any] = [None] * (2 * count + 2 + len(self.schema.returns))
        for name, place in formula.places.items():
            if place == 2 * count + 1:
                values[place] = mapped(grads.get, self.outputs)
            elif count <= place < 2 * count:
                values[place] = self.values[place]
            else:
                values[place] = mapped(functools.partial(self._unpack, name), self.values[place])
        try:
            return formula(_widened(values, 2 * count + 1) if self._widens(formula) else values)
        except OpkitError as error:
            raise error.within(self._subject(argument)) from None

    def _widens(self, formula: ByName) -> bool:
        """A user's formula gets tensors as they are: it may call a kernel that takes no others."""
        return self.schema.name.startswith("aten::") and not isinstance(formula.function, AsStored)

    def _unpack(self, name: str, saved: Any) -> Any:
        if not isinstance(saved, Saved):
            return saved
        if saved.data.storage.version != saved.version:
            raise AutogradError(
                f"{self.schema.full_name}: its gradient needs '{name}' ({summary(saved.data)}), "
                f"which has been changed in place:\nit was saved at version {saved.version}, and "
                f"is now at version {saved.data.storage.version}. Views share one version.\n"
                "Use an operator without the underscore, or change a .clone() of it."
            )
        if not recording.enabled:
            original = saved.original()
            return saved.data if original is None else original
        # The backward pass is being recorded, so the tensor needs the history that it had.
        tensor = untracked(saved.data)
        is_output = saved.output is not None and tensor.dtype in FLOATS
        edge = edge_to(self, saved.output or 0, tensor) if is_output else saved.edge
        tensor.autograd = History(edge)
        return tensor

    def _part(self, argument: Input, found: Any) -> Any:
        """One tensor's gradient out of its argument's. None stands for zeros."""
        edge: Any = argument.edge
        try:
            part = part_at(found, argument.path[1:])
        except LookupError:
            raise AutogradError(
                f"{self._subject(argument)} is missing: the formula must return one for each "
                f"tensor in the argument, found {summary(found)}."
            ) from None
        if part is None:
            lens, dtype = edge.descriptor.lens, edge.descriptor.dtype
            part = ops.aten.zeros(lens, dtype=dtype, device=edge.device)
        try:
            return fitted(part, edge)
        except OpkitError as error:
            raise error.within(self._subject(argument)) from None

    def _subject(self, argument: Input) -> str:
        return f"the gradient of {self.schema.full_name} for '{argument.name(self.schema)}'"

    def _no_formula(self, argument: Input) -> AutogradError:
        name = self.schema.arguments[argument.path[0]].name
        return AutogradError(
            f"{self.schema.full_name} has no gradient formula for '{name}'.\n"
            "Add one with grad= in its definition or with ok.register_gradient, "
            "or .detach() that argument."
        )
