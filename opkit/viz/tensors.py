"""Pictures of tensors and descriptors: each element, linked to its slot in memory."""

import itertools
from collections.abc import Sequence

from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import ArgumentError, UndecidedError
from opkit.core.layouts import as_layout
from opkit.core.tensor import Tensor
from opkit.viz import cells, style
from opkit.viz.canvas import Canvas, shorten
from opkit.viz.picture import Picture, draw
from opkit.viz.placement import Index, Placement, Stretch

_LINKS = 46  # the height of the band of lines between elements and slots


@draw.register
def _tensor(tensor: Tensor, /, *, highlight: object = None, values: bool = True) -> Picture:
    descriptor, storage = tensor.descriptor, tensor.storage
    title = f"{title_of(descriptor)}, offset {tensor.offset}"
    title += f", on {tensor.device}" * (tensor.device != "cpu")
    if descriptor.is_symbolic or not isinstance(tensor.offset + storage.nbytes, int):
        return _axes(title, descriptor)
    has_values = values and storage.device.memory is not None
    memory = storage.numpy(descriptor.dtype) if has_values else None
    size = int(storage.nbytes) // descriptor.dtype.itemsize
    return picture_of(title, Placement(descriptor, int(tensor.offset), size, memory, highlight))


@draw.register
def _descriptor(descriptor: TensorDescriptor, /, *, highlight: object = None) -> Picture:
    if descriptor.is_symbolic:
        return _axes(title_of(descriptor), descriptor)
    return picture_of(title_of(descriptor), _alone(descriptor, highlight))


def draw_layouts(
    shape: Sequence[int], layouts: Sequence[str], *, highlight: object = None
) -> Picture:
    """One shape's memory in each of several layouts. Elements are numbered in reading order."""
    if not isinstance(layouts, list | tuple) or not layouts:
        raise ArgumentError(f"'layouts' is a list such as ['NCHW', 'NHWC'], found {layouts!r}.")
    descriptors = [
        TensorDescriptor("float32", shape, layout=as_layout(name).name) for name in layouts
    ]
    if descriptors[0].is_symbolic:
        raise UndecidedError(f"layouts can be drawn for numbers only, found shape {tuple(shape)}.")
    placements = [_alone(descriptor, highlight) for descriptor in descriptors]
    first = placements[0]
    numbers = {index: str(_reading_position(index, first.shape)) for index in first.slots}

    def label(stretch: Stretch) -> str:
        return "".join(numbers[index] for index in stretch.indices)

    lines = [f"shape {first.shape}, numbered in reading order", *_cropping(first)]
    canvas = _headed(lines)
    if numbers:
        cells.grid(canvas, canvas.bottom + 8, first, numbers.__getitem__)
    slots = [str(slot) for placement in placements for slot in placement.slots.values()]
    width = cells.cell_width(numbers.values(), slots)
    for name, placement in zip(layouts, placements, strict=True):
        heading = f"{name}: {_strides(placement.descriptor)}"
        if placement.highlighted:
            heading += f"; outlined: {_highlighted_slots(placement)}"
        canvas.text(0, canvas.bottom + 16, shorten(heading, 120), size=8)
        cells.strip(canvas, canvas.bottom + 4, width, placement, label)
        lines += [heading, "  " + " ".join(label(s) or "…" for s in placement.stretches())]
    return canvas.picture("\n".join(lines))


def _alone(descriptor: TensorDescriptor, highlight: object) -> Placement:
    """A descriptor in the least memory that holds it."""
    offset, size = -int(descriptor.lowest_offset), int(descriptor.element_space)
    return Placement(descriptor, offset, size, highlight=highlight)


def _reading_position(index: Index, shape: Index) -> int:
    position = 0
    for step, length in zip(index, shape, strict=True):
        position = position * length + step
    return position


def title_of(descriptor: TensorDescriptor) -> str:
    """Its dtype, layout, shape and strides."""
    layout = f" {descriptor.layout}" if descriptor.layout not in (None, "NCHW", "NCDHW") else ""
    return f"{descriptor.dtype}{layout}, shape {descriptor.shape}, {_strides(descriptor)}"


def _strides(descriptor: TensorDescriptor) -> str:
    stored = f"stored lens {descriptor.lens}, " if descriptor.vector_length > 1 else ""
    return f"{stored}strides {descriptor.strides}"


def _cropping(placement: Placement) -> list[str]:
    return [] if placement.is_whole else [f"only the first corner is drawn: {placement.shown}"]


def _highlighted_slots(placement: Placement) -> str:
    slots = [str(placement.slots[index]) for index in placement.highlighted]
    return f"slot{'s' * (len(slots) > 1)} {', '.join(slots)}"


def _headed(lines: list[str]) -> Canvas:
    canvas = Canvas()
    for number, line in enumerate(lines):
        ink = style.ORANGE if line.startswith("!") else style.INK
        canvas.text(0, 13 * number, shorten(line, 118), bold=number == 0, colour=ink)
    return canvas


def _axes(title: str, descriptor: TensorDescriptor) -> Picture:
    """With symbolic lengths there are no slots to draw, only the formula."""
    pairs = enumerate(zip(descriptor.lens, descriptor.strides, strict=True))
    lines = [title, "symbolic, so there are no slots to draw"]
    lines += [
        f"  axis {axis}: length {length}, stride {stride}" for axis, (length, stride) in pairs
    ]
    return _headed(lines).picture("\n".join(lines))


def picture_of(title: str, placement: Placement, notes: Sequence[str] = ()) -> Picture:
    """Elements linked to slots. `notes` take the place of the list of outlined slots."""
    lines = [title, placement.facts(), *_cropping(placement), *notes]
    if placement.is_outside:
        lines.append(
            f"! it leaves the storage of {placement.size:,} slots, so as_strided would refuse it"
        )
    if placement.highlighted and not notes:
        lines.append(f"outlined: {_highlighted_slots(placement)}")
    canvas = _headed(lines)
    if placement.slots:
        _paint(canvas, placement)
    return canvas.picture("\n".join(lines + _rows(placement)))


def _paint(canvas: Canvas, placement: Placement) -> None:
    slots, stretches, value = placement.slots, placement.stretches(), placement.value
    has_values = placement.memory is not None
    top = cells.caption(canvas, "the tensor" if has_values else "the slot of each element")
    cells.grid(canvas, top, placement, lambda index: value(slots[index]) or str(slots[index]))

    small = [*map(cells.index_text, slots), *(str(stretch.start) for stretch in stretches)]
    width = cells.cell_width([value(stretch.start) for stretch in stretches], small)
    if max(len(slots), len(stretches)) * width <= cells.PAGE:
        top = _links(canvas, placement, width)
        if has_values:
            cells.strip(canvas, top, width, placement, lambda stretch: value(stretch.start))
        else:
            cells.strip(canvas, top, width, placement, _owner, cells.SMALL)
        cells.caption(canvas, "memory, by slot" + _legend(placement), gap=7)
    else:  # lines across wrapped rows could not be followed, so each slot names its element
        top = cells.caption(canvas, "memory, with the index in each slot" + _legend(placement))
        cells.strip(canvas, top, cells.cell_width([], small), placement, _owner, cells.SMALL)


def _links(canvas: Canvas, placement: Placement, width: float) -> float:
    """The elements in a row, and a line from each to its slot. Gives the height of those slots."""
    top = cells.caption(canvas, "its indices, in reading order")
    bottom = top + 16
    places = {stretch.start: place for place, stretch in enumerate(placement.stretches())}
    for number, (index, slot) in enumerate(placement.slots.items()):
        middle = (number + 0.5) * width
        canvas.box(number * width, top, width, 16, **cells.look(placement, [index]))
        canvas.text(middle, top + 8, cells.index_text(index), align="center", size=cells.SMALL)
        colour = style.COLOURS[placement.group(index) % len(style.COLOURS)]
        weight = 2.2 if index in placement.highlighted else 0.5 if placement.highlighted else 1.1
        end = ((places[slot] + 0.5) * width, bottom + _LINKS)
        canvas.line([(middle, bottom), end], colour=colour, weight=weight)
    return bottom + _LINKS


def _owner(stretch: Stretch) -> str:
    return cells.index_text(stretch.indices[0]) if len(stretch.indices) == 1 else ""


def _legend(placement: Placement) -> str:
    counts = {len(stretch.indices) for stretch in placement.stretches()}
    notes = ["hatched: not in this tensor"] * (0 in counts and placement.is_whole)
    notes += ["!: outside the storage"] * (placement.is_outside and placement.memory is not None)
    notes += ["xN: N elements share it"] * (max(counts) > 1)
    return f" ({'; '.join(notes)})" if notes else ""


def _rows(placement: Placement) -> list[str]:
    """The text form of the elements: `value@slot`, a row of the last axis on each line."""
    lines = []
    for outer, row in itertools.groupby(placement.slots.items(), lambda item: item[0][:-1]):
        name = ", ".join([*map(str, outer), ":"]) if placement.shape else ""
        lines.append(f"[{name}] " + " ".join(f"{placement.value(slot)}@{slot}" for _, slot in row))
    return lines
