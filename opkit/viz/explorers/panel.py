"""Controls as ipywidgets. They take JupyterLab's theme, and the picture has its own background.

Labels are escaped HTML, since a widget's own description would read $...$ as mathematics.
"""

import html
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import ipywidgets as widgets
from ipywidgets import Layout, Widget

from opkit.viz import style
from opkit.viz.explorers.controls import Choice, Control, Slider, Sliders, Switches
from opkit.viz.picture import Picture, screen_width
from opkit.viz.style import printable

Traits: TypeAlias = dict[str, Any]

_LABEL_WIDTH = 72  # in pixels, as are the rest
_AXES_WIDTH = 740
_LETTER = 7.6


class _Part(NamedTuple):
    """The widgets that hold one control's value, and all that is shown of it."""

    inputs: list[Widget]
    shown: list[Widget]


class Panel:
    """Rows of controls over an image. It calls `move(name, value)`, and is told what to show."""

    def __init__(
        self, controls: Mapping[str, Control], picture: Picture, move: Callable[[str, object], None]
    ) -> None:
        self._controls, self._move = controls, move
        self._showing: int | None = None  # the thread that is in `show`
        self._parts = {name: _part(control) for name, control in controls.items()}
        layout = Layout(max_width="100%", height="auto", flex="none", margin="8px 0 0 0")
        self._image = widgets.Image(format="png", layout=layout)
        self._note = widgets.HTML().add_class("opkit-note")
        self.box = widgets.VBox([*self._rows(), self._note, self._image])
        self.box.add_class("opkit-explorer")
        self.show(controls, picture)
        for name, part in self._parts.items():
            for each in part.inputs:
                each.observe(lambda _, name=name: self._moved(name), "value")

    def show(self, controls: Mapping[str, Control], picture: Picture, note: str = "") -> None:
        """Bring every widget up to date, without reporting those changes through `move`."""
        png = picture.png  # first, since painting is slow and may fail
        try:
            self._controls, self._showing = controls, threading.get_ident()
            for name, control in controls.items():
                for widget, traits in zip(self._parts[name].inputs, _traits(control), strict=True):
                    _update(widget, traits | {"disabled": not control.enabled})
        finally:
            self._showing = None
        _update(self._image, {"value": png, "width": str(screen_width(png))})
        self._note.value = note and f'<span style="color:{style.ORANGE}">{html.escape(note)}</span>'
        self._note.layout.display = None if note else "none"

    def _rows(self) -> Iterator[Widget]:
        rows: list[tuple[Widget, list[Widget]]] = []
        for name, control in self._controls.items():
            shown = [each.add_class(f"opkit-{name}") for each in self._parts[name].shown]
            if control.beside:
                rows[-1][1].append(widgets.HBox([_label(control.label, "auto"), *shown]))
            else:
                rows.append((_label(control.label, f"{_LABEL_WIDTH}px"), shown))
        for label, shown in rows:
            flowing = widgets.Box(shown, layout=Layout(flex_flow="row wrap", flex="1"))
            yield widgets.HBox([label, flowing], layout=Layout(flex="none"))

    def _moved(self, name: str) -> None:
        if self._showing == threading.get_ident():
            return
        control, inputs = self._controls[name], self._parts[name].inputs
        values = [each.value for each in inputs]
        if isinstance(control, Switches):
            self._move(name, dict(zip(control.options, values, strict=True)))
        elif isinstance(control, Choice):
            self._move(name, control.options[inputs[0].index])
        else:
            self._move(name, values if isinstance(control, Sliders) else values[0])


def _label(text: str, width: str) -> Widget:
    margin = "2px 10px 2px 14px" if width == "auto" else "2px"
    return widgets.HTML(html.escape(text), layout=Layout(width=width, flex="none", margin=margin))


def _wide(pixels: float) -> Layout:
    return Layout(width=f"{pixels:.0f}px", flex="none")


def _part(control: Control) -> _Part:
    if isinstance(control, Slider):
        slider = widgets.IntSlider(layout=_wide(300 if control.has_buttons else 210))
        buttons = [_button(slider, -1), _button(slider, 1)] if control.has_buttons else []
        return _Part([slider], [*buttons, slider])
    if isinstance(control, Sliders):
        room = f"{len(control.axes[0]) * _LETTER + 6:.0f}px"
        width, narrow = min(_AXES_WIDTH / len(control.axes), 280), {"description_width": room}
        inputs = [
            widgets.IntSlider(description=axis, style=narrow, layout=_wide(width))
            for axis in control.axes
        ]
    elif isinstance(control, Switches):
        texts = [control.prefix + option for option in control.options]
        inputs = [
            widgets.Checkbox(description=text, indent=False, layout=_wide(len(text) * _LETTER + 42))
            for text in texts
        ]
    elif isinstance(control, Choice):
        letters = min(max(map(len, control.options)), 32)
        inputs = [widgets.Dropdown(layout=_wide(letters * _LETTER + 46))]
    else:
        inputs = [widgets.Text(continuous_update=False, layout=_wide(190))]
    return _Part(inputs, list(inputs))


def _button(slider: widgets.IntSlider, by: int) -> Widget:
    name, icon = ("next", "chevron-right") if by > 0 else ("previous", "chevron-left")
    button = widgets.Button(icon=icon, tooltip=name, layout=_wide(34))
    button.on_click(lambda _: setattr(slider, "value", slider.value + by))  # it stops at its ends
    return button


def _traits(control: Control) -> list[Traits]:
    """What each of a control's widgets should hold."""
    value = control.value
    if isinstance(control, Slider):
        return [{"min": control.low, "max": control.high, "value": value}]
    if isinstance(control, Sliders):
        pairs = zip(control.ranges, value, strict=True)
        return [{"min": min(low, n), "max": max(high, n), "value": n} for (low, high), n in pairs]
    if isinstance(control, Switches):
        return [{"value": name in value} for name in control.options]
    if isinstance(control, Choice):
        labels = tuple(map(printable, control.options))
        return [{"options": labels, "index": control.options.index(value)}]
    return [{"value": printable(value)}]


def _update(widget: Widget, traits: Traits) -> None:
    """A slider's range is widened, then its value is set, and then the range is narrowed.

    The browser applies the parts of one message in any order. If a value is outside the range at
    any moment, it clamps the value, and sends that back as though the learner had chosen it.
    """
    if "min" in traits:
        widget.min, widget.max = min(widget.min, traits["min"]), max(widget.max, traits["max"])
        widget.value = traits["value"]
    with widget.hold_sync():
        for name, value in traits.items():
            if getattr(widget, name) != value:
                setattr(widget, name, value)
