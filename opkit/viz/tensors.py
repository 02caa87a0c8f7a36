"""Pictures of tensors and descriptors: a grid of elements, linked to a strip of memory."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import ArgumentError, UndecidedError
from opkit.core.layouts import as_layout
from opkit.core.tensor import Tensor
from opkit.viz import style
from opkit.viz.canvas import BoxStyle, Canvas, shorten, text_size
from opkit.viz.picture import Picture, draw
from opkit.viz.placement import Index, Placement, Span

_LINKS = 46  # the height of the band of lines between elements and slots

_PAGE = 640  # the width at which rows wrap
_HEIGHT = 22
_SMALL = 6.5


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
    return picture_of(title_of(descriptor), _in_least_memory(descriptor, highlight))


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
    placements = [_in_least_memory(descriptor, highlight) for descriptor in descriptors]
    first = placements[0]
    numbers = {index: str(_reading_position(index, first.shape)) for index in first.slots}

    def label(span: Span) -> str:
        return "".join(numbers[index] for index in span.indices)

    lines = [f"shape {first.shape}, numbered in reading order", *_cropping(first)]
    canvas = _with_heading(lines)
    if numbers:
        _grid(canvas, canvas.bottom + 8, first, numbers.__getitem__)
    slots = [str(slot) for placement in placements for slot in placement.slots.values()]
    width = _cell_width(numbers.values(), slots)
    for name, placement in zip(layouts, placements, strict=True):
        heading = f"{name}: {_strides(placement.descriptor)}"
        if placement.highlighted:
            heading += f"; outlined: {_highlighted_slots(placement)}"
        canvas.text(0, canvas.bottom + 16, shorten(heading, 120), size=8)
        _strip(canvas, canvas.bottom + 4, width, placement, label)
        lines += [heading, "  " + " ".join(label(s) or "…" for s in placement.spans())]
    return canvas.picture("\n".join(lines))


def _in_least_memory(descriptor: TensorDescriptor, highlight: object) -> Placement:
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


def _with_heading(lines: list[str]) -> Canvas:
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
    return _with_heading(lines).picture("\n".join(lines))


def picture_of(title: str, placement: Placement, notes: Sequence[str] = ()) -> Picture:
    """Elements linked to slots. `notes` take the place of the list of outlined slots."""
    lines = [title, placement.facts(), *_cropping(placement), *notes]
    if placement.is_outside:
        lines.append(
            f"! it leaves the storage of {placement.size:,} slots, so as_strided would refuse it"
        )
    if placement.highlighted and not notes:
        lines.append(f"outlined: {_highlighted_slots(placement)}")
    canvas = _with_heading(lines)
    if placement.slots:
        _paint(canvas, placement)
    return canvas.picture("\n".join(lines + _rows(placement)))


def _paint(canvas: Canvas, placement: Placement) -> None:
    slots, spans, value = placement.slots, placement.spans(), placement.value
    has_values = placement.memory is not None
    top = _caption(canvas, "the tensor" if has_values else "the slot of each element")
    _grid(canvas, top, placement, lambda index: value(slots[index]) or str(slots[index]))

    small = [*map(_index_text, slots), *(str(span.start) for span in spans)]
    width = _cell_width([value(span.start) for span in spans], small)
    if max(len(slots), len(spans)) * width <= _PAGE:
        top = _links(canvas, placement, width)
        if has_values:
            _strip(canvas, top, width, placement, lambda span: value(span.start))
        else:
            _strip(canvas, top, width, placement, _owner, _SMALL)
        _caption(canvas, "memory, by slot" + _legend(placement), gap=7)
    else:  # lines across wrapped rows could not be followed, so each slot names its element
        top = _caption(canvas, "memory, with the index in each slot" + _legend(placement))
        _strip(canvas, top, _cell_width([], small), placement, _owner, _SMALL)


def _links(canvas: Canvas, placement: Placement, width: float) -> float:
    """The elements in a row, and a line from each to its slot. Returns the y of those slots."""
    top = _caption(canvas, "its indices, in reading order")
    bottom = top + 16
    places = {span.start: place for place, span in enumerate(placement.spans())}
    for number, (index, slot) in enumerate(placement.slots.items()):
        middle = (number + 0.5) * width
        canvas.box(number * width, top, width, 16, **_box_style(placement, [index]))
        canvas.text(middle, top + 8, _index_text(index), align="center", size=_SMALL)
        colour = style.COLOURS[placement.group(index) % len(style.COLOURS)]
        weight = 2.2 if index in placement.highlighted else 0.5 if placement.highlighted else 1.1
        end = ((places[slot] + 0.5) * width, bottom + _LINKS)
        canvas.line([(middle, bottom), end], colour=colour, weight=weight)
    return bottom + _LINKS


def _owner(span: Span) -> str:
    return _index_text(span.indices[0]) if len(span.indices) == 1 else ""


def _legend(placement: Placement) -> str:
    counts = {len(span.indices) for span in placement.spans()}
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


def _index_text(index: Iterable[object]) -> str:
    return shorten(",".join(map(str, index)), 13)


def _cell_width(large: Iterable[str], small: Iterable[str]) -> float:
    """Room for the longest label of each size."""
    widths = [text_size(text)[0] for text in large] + [text_size(text, _SMALL)[0] for text in small]
    return max(max(widths, default=0) + 6, _HEIGHT)


def _box_style(placement: Placement, indices: list[Index]) -> BoxStyle:
    """How to paint the box that holds these elements."""
    if not indices:  # in a cropped picture, it may hold an element that is not shown
        return {"fill": style.PAPER, "hatch": "////" if placement.is_whole else None}
    groups = {placement.group(index) % len(style.FILLS) for index in indices}
    fill = style.FILLS[groups.pop()] if len(groups) == 1 else style.PANEL
    if any(index in placement.highlighted for index in indices):
        return {"fill": fill, "edge": style.INK, "weight": 2.2}
    return {"fill": fill, "edge": style.MUTED, "weight": 0.8}


def _caption(canvas: Canvas, text: str, gap: float = 16) -> float:
    """A small heading under everything so far. Returns the y at which to go on."""
    canvas.text(0, canvas.bottom + gap, text, size=8, colour=style.MUTED)
    return canvas.bottom + 5


def _grid(canvas: Canvas, top: float, placement: Placement, label: Callable[[Index], str]) -> None:
    """The elements as they print: a panel for the last two axes, for each index of the others."""
    *outer, rows, columns = (1,) * max(2 - len(placement.shown), 0) + placement.shown
    rank = len(placement.shown)
    width = _cell_width(map(label, placement.slots), [])
    panels = list(itertools.product(*map(range, outer)))
    names = [f"[{_index_text(panel)},:,:]" for panel in panels]
    across = max(columns * width, *(text_size(name, _SMALL)[0] for name in names)) + 12
    in_a_row = max(int(_PAGE // across), 1)
    if outer and outer[-1] < in_a_row:  # so that a column of panels is one channel
        in_a_row -= in_a_row % outer[-1]
    headroom = 12 if outer else 0
    for number, (panel, name) in enumerate(zip(panels, names, strict=True)):
        down, along = divmod(number, in_a_row)
        x, y = along * across, top + headroom + down * (rows * _HEIGHT + 20)
        if outer:
            canvas.text(x, y - 6, name, size=_SMALL, colour=style.MUTED)
        for row, column in itertools.product(range(rows), range(columns)):
            index = (*panel, row, column)[-rank:] if rank else ()
            left, upper = x + column * width, y + row * _HEIGHT
            canvas.box(left, upper, width, _HEIGHT, **_box_style(placement, [index]))
            canvas.text(left + width / 2, upper + _HEIGHT / 2, label(index), align="center")


def _strip(
    canvas: Canvas,
    top: float,
    width: float,
    placement: Placement,
    label: Callable[[Span], str],
    size: float = style.FONT_SIZE,
) -> None:
    """Memory from left to right, with each slot's number, and a count where it is shared."""
    spans = placement.spans()
    fit = max(int(_PAGE // width), 1)
    in_a_row = fit if len(spans) <= fit or fit < 4 else fit - fit % 4
    shared = any(len(span.indices) > 1 for span in spans)
    for number, span in enumerate(spans):
        down, along = divmod(number, in_a_row)
        x, y = along * width, top + down * (_HEIGHT + (26 if shared else 17))
        middle, under = x + width / 2, y + _HEIGHT + 7
        canvas.box(x, y, width, _HEIGHT, **_box_style(placement, span.indices))
        if span.length > 1:
            canvas.text(middle, y + _HEIGHT / 2, "…", align="center", bold=True)
            continue
        text, colour = label(span), style.INK if span.indices else style.MUTED
        if text and not span.indices:
            _clear_hatching(canvas, middle, y + _HEIGHT / 2, text_size(text, size)[0])
        canvas.text(middle, y + _HEIGHT / 2, text, align="center", size=size, colour=colour)
        canvas.text(middle, under, str(span.start), align="center", size=_SMALL, colour=style.MUTED)
        if len(span.indices) > 1:
            count = f"x{len(span.indices)}"
            canvas.text(
                middle, under + 9, count, align="center", size=7.5, colour=style.ORANGE, bold=True
            )


def _clear_hatching(canvas: Canvas, x: float, y: float, width: float) -> None:
    """Blank the hatching behind a value, or a line of it could be read as a minus sign."""
    canvas.box(x - width / 2 - 1, y - 5, width + 2, 10, fill=style.PAPER, edge=style.PAPER)
