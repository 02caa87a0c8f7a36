"""The node of an operator call: its `grad=` formulas, and the values that are saved for them."""

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from opkit.core.dtypes import FLOATS
from opkit.core.errors import OpkitError
from opkit.core.tensor import Tensor, untracked
from opkit.dispatch.binding import Stack
from opkit.dispatch.nested import Path, located, mapped, on_tensors, part_at
from opkit.dispatch.schema import Schema
from opkit.dispatch.tracing import summary
from opkit.kernels.patterns.definition import ByName
from opkit.kernels.patterns.gradients import AsStored, wide
from opkit.kernels.typed import aten
from opkit.transforms.autograd.engine import validate_gradient
from opkit.transforms.autograd.grad_mode import recording
from opkit.transforms.autograd.nodes import AutogradError, AutogradMeta, Edge, Node, edge_to
from opkit.transforms.autograd.views import gradient_edge

# Keyed by the position of an argument. A formula chooses its values from one list: the arguments,
# their shapes, `result`, `grad`, and then each of several results.
Formulas: TypeAlias = Mapping[int, ByName[object]]
NO_FORMULA = "has no gradient formula"


class Input(NamedTuple):
    """A tensor argument of a call. Its path starts with the argument's place."""

    path: Path
    edge: Edge | None

    def name(self, schema: Schema) -> str:
        place, *indices = self.path
        return schema.arguments[place].name + "".join(f"[{index!r}]" for index in indices)


class SavedTensor:
    """A tensor that a formula will read, and the version that it must still have then."""

    __slots__ = ("data", "edge", "original", "output", "version")

    def __init__(self, tensor: Tensor, edge: Edge | None = None, output: int | None = None) -> None:
        self.data = untracked(tensor)
        self.original = weakref.ref(tensor)  # a mode may know a tensor by its identity
        self.version = tensor.storage.version
        self.edge = edge
        self.output = output  # which result it is; keeping a result's edge would make a cycle


def _widened(values: list[object], grad_place: int) -> list[object]:
    """A formula's values, with 16-bit floats in float32 if it reads a saved float.

    Any other formula only moves or sums `grad`, and kernels sum in float32 by themselves.
    """
    saved = located([value for place, value in enumerate(values) if place != grad_place])
    if not any(tensor.dtype in FLOATS for _, tensor in saved):
        return values
    return [on_tensors(wide, value) for value in values]


class OperatorNode(Node):
    """One recorded call. It is made before the call runs, which may overwrite what it saves."""

    def __init__(self, schema: Schema, formulas: Formulas | None, inputs: list[Input]) -> None:
        super().__init__([each.edge for each in inputs])
        self.schema = schema
        self.formulas = formulas
        self.inputs = inputs
        self.values: dict[int, object] = {}  # saved, by position in the list of `Formulas`
        self.outputs: object = None  # the result, with a number for each tensor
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

    def save_result(self, result: object) -> None:
        tensors: list[Tensor] = []

        def number(item: object) -> int | None:
            if not isinstance(item, Tensor):
                return None
            tensors.append(item)
            return len(tensors) - 1

        self.outputs = mapped(number, result)
        if (place := 2 * len(self.schema.arguments)) in self.asked:
            saved = (SavedTensor(tensor, output=output) for output, tensor in enumerate(tensors))
            self.values[place] = on_tensors(lambda _: next(saved), result)
            self.holds_tensors = True
        for output, tensor in enumerate(tensors):
            if place + 2 + output in self.asked:
                self.values[place + 2 + output] = SavedTensor(tensor, output=output)
                self.holds_tensors = True

    def _save(self, tensor: Tensor) -> SavedTensor:
        self.holds_tensors = True
        return SavedTensor(tensor, gradient_edge(tensor))

    def _save_copy(self, tensor: Tensor) -> SavedTensor:
        self.holds_tensors = True
        return SavedTensor(aten.clone(tensor), gradient_edge(tensor))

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

    def _apply(self, argument: Input, grads: dict[int, Tensor]) -> object:
        if self.formulas == {}:
            return None
        formula = (self.formulas or {}).get(argument.path[0])
        if formula is None:
            raise self._no_formula(argument)
        count = len(self.schema.arguments)
        values: list[object] = [None] * (2 * count + 2 + len(self.schema.returns))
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

    def _widens(self, formula: ByName[object]) -> bool:
        """Only aten's formulas are widened: a user's may call a kernel that takes just 16 bits."""
        return self.schema.name.startswith("aten::") and not isinstance(formula.function, AsStored)

    def _unpack(self, name: str, saved: object) -> object:
        if not isinstance(saved, SavedTensor):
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
        tensor.autograd = AutogradMeta(edge)
        return tensor

    def _part(self, argument: Input, found: object) -> Tensor:
        """One tensor's gradient out of its argument's. None stands for zeros."""
        edge = argument.edge
        assert edge is not None  # or its gradient would not be wanted
        try:
            part = part_at(found, argument.path[1:])
        except LookupError:
            raise AutogradError(
                f"{self._subject(argument)} is missing: the formula must return one for each "
                f"tensor in the argument, found {summary(found)}."
            ) from None
        if part is None:
            lens, dtype = edge.descriptor.lens, edge.descriptor.dtype
            part = aten.zeros(lens, dtype=dtype, device=edge.device)
        try:
            return validate_gradient(part, edge)
        except OpkitError as error:
            raise error.within(self._subject(argument)) from None

    def _subject(self, argument: Input) -> str:
        return f"the gradient of {self.schema.full_name} for '{argument.name(self.schema)}'"

    def _no_formula(self, argument: Input) -> AutogradError:
        name = self.schema.arguments[argument.path[0]].name
        return AutogradError(
            f"{self.schema.full_name} {NO_FORMULA} for '{name}'.\n"
            "Add one with grad= in its definition or with ok.register_gradient, "
            "or .detach() that argument."
        )
