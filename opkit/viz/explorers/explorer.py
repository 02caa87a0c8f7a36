"""An explorer: controls, and a picture that follows them."""

import base64
import copy
import functools
import io
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, cast

from opkit.core.errors import ArgumentError, OpkitError, did_you_mean
from opkit.core.locks import new_lock
from opkit.viz import style
from opkit.viz.canvas import Canvas, shorten
from opkit.viz.explorers.controls import Control, Slider
from opkit.viz.picture import MimeBundle, Picture, screen_width

if TYPE_CHECKING:
    from opkit.viz.explorers.panel import Panel

_WIDGET = "application/vnd.jupyter.widget-view+json"
_RUN_THE_CELL = "A still picture. Run the cell for its controls."
_UPGRADE = "A still picture. Its controls need ipywidgets 8."


class Scene:
    """What is being explored. A control may depend only on those before it in `controls`.

    Changes are tried on a shallow copy, so a scene replaces its attributes and never alters them.
    """

    controls: dict[str, Control]

    def changed(self, name: str) -> None:
        """Update the controls that depend on this one, whose value has just changed."""

    def draw(self) -> Picture:
        """The picture of the controls' values. An OpkitError is shown in its place."""
        raise NotImplementedError

    def slider(self, name: str) -> Slider:
        """The control of this name, which is a slider."""
        return cast(Slider, self.controls[name])

    def __getitem__(self, name: str) -> Any:
        return self.controls[name].value


class Explorer:
    """What `viz.explore` returns: live in a notebook, a still once saved, and text elsewhere."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._picture: Picture | None = None
        self._panel: Panel | None = None
        self._lock = new_lock()  # JupyterLab may move controls from a thread of its own

    @property
    def settings(self) -> dict[str, Any]:
        """Each control's value, by the name that `set` takes."""
        return {name: control.value for name, control in self._scene.controls.items()}

    def set(self, **settings: object) -> Self:
        """Move controls, as the mouse would. If one cannot take its value, none of them moves."""
        with self._lock:
            scene, before = _moved(self._scene, settings), (self._scene, self._picture)
            try:
                self._scene, self._picture = scene, None
                self._show()
            except BaseException:  # KeyboardInterrupt too: it may come while the picture is painted
                self._scene, self._picture = before
                self._show()
                raise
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

    def _move(self, name: str, value: object) -> None:
        """A control has moved on screen. If the picture cannot follow, the control goes back."""
        try:
            self.set(**{name: value})
        except KeyboardInterrupt:
            self._put_back(name, "Stopped")
        except OpkitError as error:  # the browser had not yet heard of a new range
            self._put_back(name, str(error))
        except Exception as error:
            self._put_back(name, f"{type(error).__name__}: {error}")
            raise  # Jupyter shows the traceback in its log, and not under the cell

    def _put_back(self, name: str, why: str) -> None:
        label = self._scene.controls[name].label
        self._show(f'{shorten(why, 200).rstrip(".")}. The control "{label}" is back where it was.')

    def _show(self, note: str = "") -> None:
        with self._lock:
            if self._panel is not None:
                self._panel.show(self._scene.controls, self.picture, note)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> MimeBundle:
        # A front end takes the first that it can show: the widget, the image, or the text.
        picture, is_live = self.picture, _can_show_widgets()
        still = _stacked(_banner(_RUN_THE_CELL if is_live else _UPGRADE), picture.png)
        data: dict[str, object] = {
            "image/png": base64.b64encode(still).decode(),
            "text/plain": picture.text,
        }
        metadata: dict[str, object] = {"image/png": {"width": screen_width(still)}}
        if not is_live:
            return data, metadata
        # Written out, since a widget of ipywidgets 7, which Colab has, gives no bundle of its own.
        live = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        live["opkit_explorer"] = True  # for opkit.cli
        return {_WIDGET: live} | data, metadata

    def __repr__(self) -> str:
        return self.picture.text


def _can_show_widgets() -> bool:
    """Colab shows those of ipywidgets 7, but JupyterLab 4 shows an error in their place."""
    import ipywidgets  # it is slow to import

    return "google.colab" in sys.modules or not ipywidgets.__version__.startswith("7.")


@functools.cache
def _banner(text: str) -> bytes:
    canvas = Canvas()
    canvas.text(0, 0, text, colour=style.ORANGE)
    return canvas.picture(text).png


def _stacked(upper: bytes, lower: bytes) -> bytes:
    """One PNG above another. The widget shows the lower alone, and painting it twice is slow."""
    from PIL import Image  # a script that prints an explorer never needs it

    file = io.BytesIO()
    with Image.open(io.BytesIO(upper)) as top, Image.open(io.BytesIO(lower)) as bottom:
        size = max(top.width, bottom.width), top.height + bottom.height
        both = Image.new("RGB", size, style.PAPER)
        both.paste(top, (0, 0))
        both.paste(bottom, (0, top.height))
    both.quantize(256, Image.Quantize.MAXCOVERAGE).save(file, "png")
    return file.getvalue()


def _moved(scene: Scene, settings: Mapping[str, object]) -> Scene:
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
