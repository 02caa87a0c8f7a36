"""An explorer: controls, and a picture that follows them."""

import copy
import threading
from collections.abc import Mapping
from typing import Any, Self

from opkit.core.errors import ArgumentError, OpkitError, did_you_mean
from opkit.viz import style
from opkit.viz.canvas import Canvas
from opkit.viz.explorers.controls import Control
from opkit.viz.picture import Picture

_WIDGET = "application/vnd.jupyter.widget-view+json"


class Scene:
    """What is being explored. A control may depend only on those before it in `controls`.

    Changes are tried on a shallow copy, so a scene replaces its attributes and never alters them.
    """

    controls: dict[str, Control]

    def changed(self, name: str) -> None:
        """Bring the other controls into line with this one."""

    def draw(self) -> Picture:
        """The picture of the controls' values. An OpkitError is shown in its place."""
        raise NotImplementedError

    def __getitem__(self, name: str) -> Any:
        return self.controls[name].value


class Explorer:
    """What `viz.explore` returns: live in a notebook, a still once saved, and text elsewhere."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._picture: Picture | None = None
        self._panel: Any = None
        self._lock = threading.RLock()  # JupyterLab moves controls from a thread of its own

    @property
    def settings(self) -> dict[str, Any]:
        """Each control's value, by the name that `set` takes."""
        return {name: control.value for name, control in self._scene.controls.items()}

    def set(self, **settings: Any) -> Self:
        """Move controls, as the mouse would. If one cannot take its value, none of them moves."""
        with self._lock:
            self._scene, self._picture = _moved(self._scene, settings), None
            if self._panel is not None:
                self._panel.show(self._scene.controls, self.picture)
        return self

    @property
    def picture(self) -> Picture:
        """What it shows now: a message, if the controls' values do not fit together."""
        with self._lock:
            if self._picture is None:
                try:
                    self._picture = self._scene.draw()
                except OpkitError as error:
                    self._picture = _message(error)
            return self._picture

    @property
    def widget(self) -> Any:
        """The controls and the picture as one ipywidget, to place in a layout of your own."""
        from opkit.viz.explorers.panel import Panel  # ipywidgets is slow to import

        with self._lock:
            if self._panel is None:
                self._panel = Panel(self._scene.controls, self.picture, self._move)
            return self._panel.box

    def _move(self, name: str, value: Any) -> None:
        try:
            self.set(**{name: value})
        except OpkitError:  # the browser had not yet heard of a new range, so tell it again
            self.set()

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> tuple[Any, Any]:
        # A front end takes the first that it can show: the widget, the image, or the text.
        data, metadata = self.picture._repr_mimebundle_()
        live = self.widget._repr_mimebundle_()[_WIDGET] | {"opkit_explorer": True}  # cli/stills.py
        return {_WIDGET: live} | data, metadata

    def __repr__(self) -> str:
        return self.picture.text


def _moved(scene: Scene, settings: Mapping[str, Any]) -> Scene:
    for name in settings:
        if name not in scene.controls:
            raise ArgumentError(
                f"this explorer has no control {name!r}; it has {', '.join(scene.controls)}."
                + did_you_mean(name, scene.controls)
            )
    trial = copy.copy(scene)
    trial.controls = {name: copy.copy(control) for name, control in scene.controls.items()}
    for name in (name for name in scene.controls if name in settings):
        control = trial.controls[name]
        try:
            value = control.checked(settings[name])
        except OpkitError as error:
            raise error.within(name) from None
        if value != control.value:
            control.value = value
            trial.changed(name)
    return trial


def _message(error: OpkitError) -> Picture:
    canvas, heading = Canvas(), "Nothing to draw with these settings"
    canvas.text(0, 0, heading, bold=True, colour=style.ORANGE)
    canvas.paragraph(str(error))
    return canvas.picture(f"{heading}\n{error}")
