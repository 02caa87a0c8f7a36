"""The explorer of strides and layouts: the same memory, read through other shapes and strides."""

import contextlib
from typing import Any

from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import OpkitError
from opkit.core.layouts import LAYOUTS, dense_strides
from opkit.core.tensor import Tensor
from opkit.viz import tensors
from opkit.viz.explorers.controls import Choice, Control, Slider, Sliders, Text, numbers_in, typed
from opkit.viz.explorers.explorer import Scene
from opkit.viz.picture import Picture, draw
from opkit.viz.placement import Placement

_FREE, _ROWS, _COLUMNS = "any strides", "row-major", "column-major"
_MOST_AXES, _LARGEST = 5, 999  # beyond these, typing is easier than dragging


class StridesScene(Scene):
    """Under a layout the strides follow the lengths. Moving a stride leaves the layout."""

    def __init__(self, subject: Tensor | TensorDescriptor, /) -> None:
        self.given = given = subject.descriptor if isinstance(subject, Tensor) else subject
        self.known = (*given.shape, *given.strides)
        rank = len(given.shape)
        named = [name for name, layout in LAYOUTS.items() if len(layout.letters) == rank]
        rows = {"shape": given.shape, "strides": _logical_strides(given), "index": (0,) * rank}
        is_small = all(type(n) is int and abs(n) <= _LARGEST for n in self.known)
        axes = LAYOUTS[named[0]].logical if named else [f"axis {axis}" for axis in range(rank)]
        self.controls: dict[str, Control] = {
            "layout": Choice(
                "layout", _first_layout(given), options=[_FREE, _ROWS, _COLUMNS, *named]
            )
        }
        for name, values in rows.items():
            self.controls[name] = (
                Sliders(name, tuple(values), axes=axes)
                if is_small and 1 <= rank <= _MOST_AXES
                else Text(name, typed(values))
            )
        self.size: int | None = None  # of a tensor's storage; a descriptor has what it needs
        self.memory = None
        if isinstance(subject, Tensor) and type(subject.offset + subject.storage.nbytes) is int:
            storage, offset = subject.storage, int(subject.offset)
            self.size = int(storage.nbytes) // given.dtype.itemsize
            self.memory = storage.numpy(given.dtype) if storage.device.memory else None
            high = max(min(self.size - 1, 2**53), offset)  # a browser's numbers are float64
            self.controls["offset"] = Slider("offset", offset, high=high)
        self._update_ranges(afresh=True)

    def changed(self, name: str) -> None:
        if name == "strides":
            self.controls["layout"].value = _FREE
        with contextlib.suppress(OpkitError):  # `draw` will meet it too, and show it
            shape = numbers_in(self.controls["shape"], self.known)
            if name == "shape":
                self._keep_index_inside(shape)
            if name in ("shape", "layout") and self["layout"] != _FREE:
                self._put("strides", _logical_strides(self._descriptor()))
        self._update_ranges(afresh=name == "layout")

    def draw(self) -> Picture:
        descriptor = self._descriptor()
        if descriptor.is_symbolic:
            return draw(descriptor)
        offset, size = -int(descriptor.lowest_offset), int(descriptor.element_space)
        if self.size is not None:
            offset, size = self["offset"], self.size
        notes, index = [_answers(descriptor)], None
        if descriptor.numel:
            index = numbers_in(self.controls["index"])
            notes.append(_formula(descriptor, index, offset))
        title = tensors.title_of(descriptor) + f", offset {offset}" * (self.size is not None)
        return tensors.picture_of(
            title, Placement(descriptor, offset, size, self.memory, index), notes
        )

    def _descriptor(self) -> TensorDescriptor:
        given, layout = self.given, self["layout"]
        shape = numbers_in(self.controls["shape"], self.known)
        if (
            layout == given.layout
            and given.vector_length > 1
            and typed(shape) == typed(given.shape)
        ):
            return given  # it may have gaps, which no other control could describe
        if layout in LAYOUTS:
            return TensorDescriptor(given.dtype, shape, layout=layout)
        if layout == _FREE:
            strides = numbers_in(self.controls["strides"], self.known)
        else:
            shape = TensorDescriptor(given.dtype, shape).lens  # names become symbols
            strides = dense_strides(shape, None if layout == _ROWS else range(len(shape))[::-1])
        return TensorDescriptor(given.dtype, shape, strides=strides)

    def _put(self, name: str, values: tuple[Any, ...]) -> None:
        self.controls[name].value = self.controls[name].checked(values)

    def _keep_index_inside(self, shape: tuple[Any, ...]) -> None:
        index = [*numbers_in(self.controls["index"]), *[0] * len(shape)]
        lengths = [length if isinstance(length, int) else 1 for length in shape]
        self._put(
            "index", tuple(max(min(i, n - 1), 0) for i, n in zip(index, lengths, strict=False))
        )

    def _update_ranges(self, afresh: bool) -> None:
        """Fit the sliders' ranges to their values. They only grow, or a dragged handle slips."""
        shape, strides, index = (self.controls[name] for name in ("shape", "strides", "index"))
        layout = LAYOUTS.get(self["layout"])
        strides.enabled = layout is None or layout.vector_length == 1
        if not (
            isinstance(shape, Sliders)
            and isinstance(strides, Sliders)
            and isinstance(index, Sliders)
        ):
            return
        index.ranges = [(0, max(length - 1, 0)) for length in shape.value]
        for control, least, room in ((shape, 0, 8), (strides, -4, 12)):
            low, high = min(least, *control.value), max(room, *control.value)
            if afresh:
                high = max(room, 2 * max(map(abs, control.value)))
            else:
                low, high = min(low, control.ranges[0][0]), max(high, control.ranges[0][1])
            control.ranges = [(low, high)] * len(control.axes)


def _first_layout(given: TensorDescriptor) -> str:
    if given.vector_length > 1:
        return str(given.layout)
    for name in filter(None, [given.layout, *given.possible_layouts()]):
        if TensorDescriptor(given.dtype, given.lens, layout=name) == given:
            return name
    # Symbolic strides must follow the lengths, or numbers in place of the names would not draw.
    return _ROWS if given.is_symbolic and given.is_contiguous else _FREE


def _logical_strides(descriptor: TensorDescriptor) -> tuple[Any, ...]:
    """In the order of `shape`. In a vectorised layout, C's is that of a block of channels."""
    if descriptor.vector_length == 1:
        return descriptor.strides
    stored = LAYOUTS[str(descriptor.layout)].stored
    return tuple(descriptor.strides[stored.index(letter)] for letter in "NCHW")


def _answers(descriptor: TensorDescriptor) -> str:
    answers = {"contiguous": descriptor.is_contiguous, "packed": descriptor.is_packed}
    parts = [f"{question}: {'yes' if answer else 'no'}" for question, answer in answers.items()]
    if len(descriptor.lens) in (4, 5):
        parts.append(f"possible layouts: {', '.join(descriptor.possible_layouts()) or 'none'}")
    return "; ".join(parts)


def _formula(descriptor: TensorDescriptor, index: tuple[int, ...], offset: int) -> str:
    slot, steps, lane = offset + descriptor.offset(index), list(index), ""
    if descriptor.vector_length > 1:
        steps[1], place = divmod(index[1], descriptor.vector_length)
        lane = f" + lane {place}"
    pairs = zip(steps, _logical_strides(descriptor), strict=True)
    terms = [f"{step}·{f'({stride})' if stride < 0 else stride}" for step, stride in pairs]
    return f"outlined: [{typed(index)}], in slot {' + '.join([str(offset), *terms])}{lane} = {slot}"
