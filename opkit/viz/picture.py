"""A picture, which is an image for people and an exact text for terminals and tests."""

import base64
import inspect
import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import singledispatch
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.core.locks import awaited_lock, cached_property
from opkit.viz import style
from opkit.viz.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DPI = 160
_SCREEN_DPI = 96  # the size it is shown at, so that it stays sharp on a dense screen
_MOST_PIXELS = 4000  # along one side
_FORMATS = (".png", ".svg", ".pdf", ".txt")
_painting = awaited_lock()  # matplotlib's style is global, and explorers paint from a thread


class Picture:
    """`paint` draws on an empty matplotlib Figure, and `text` says the same in words.

    Nothing is painted until the image is needed. nbval ignores images but compares the text, so
    put in it every fact that the image shows.
    """

    def __init__(self, text: str, paint: Callable[["Figure"], object]) -> None:
        self.text = printable(text)
        self._paint = paint

    @cached_property
    def png(self) -> bytes:
        """The image, with a palette: that is smaller, and notebooks hold many."""
        from PIL import Image

        full, small = io.BytesIO(), io.BytesIO()
        with self._figure() as figure:
            dpi = min(_DPI, _MOST_PIXELS / max(figure.get_size_inches()))
            figure.savefig(full, format="png", dpi=dpi)
        with Image.open(full) as image:
            image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(small, "png")
        return small.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as .png, .svg, .pdf or .txt, whichever `path` ends in."""
        file = Path(path)
        suffix = file.suffix.lower()
        if suffix not in _FORMATS:
            raise InvalidValueError(
                f"a picture is saved as {', '.join(_FORMATS)}; found {file.name!r}."
            )
        file.write_bytes(self._encoded(suffix[1:]))  # painted first, so a failure loses no file

    def _encoded(self, kind: str) -> bytes:
        if kind == "png":
            return self.png
        if kind == "txt":
            return f"{self.text}\n".encode()
        buffer = io.BytesIO()
        with self._figure() as figure:
            figure.savefig(buffer, format=kind)
        return buffer.getvalue()

    @contextmanager
    def _figure(self) -> Iterator["Figure"]:
        # Not through pyplot, which would keep the figure alive and show it a second time.
        import matplotlib.style
        from matplotlib.figure import Figure

        from opkit.viz.labels import make_labels_plain

        with _painting, matplotlib.style.context(["default", style.RC]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the text form has it
            figure = Figure(figsize=(6.4, 3.6), layout="constrained")
            self._paint(figure)
            make_labels_plain(figure)
            yield figure

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> tuple[Any, Any]:
        data = {"image/png": base64.b64encode(self.png).decode(), "text/plain": self.text}
        return data, {"image/png": {"width": screen_width(self.png)}}

    def __repr__(self) -> str:
        return self.text


def screen_width(png: bytes) -> int:
    """How wide to show a picture's image, in CSS pixels."""
    return int.from_bytes(png[16:20], "big") * _SCREEN_DPI // _DPI  # from a PNG's first chunk


Painter = TypeVar("Painter", bound=Callable[..., Picture])


@singledispatch
def _painter(subject: object, /, *args: Any, **options: Any) -> Picture:
    known = sorted(kind.__name__ for kind in _painter.registry if kind is not object)
    raise ArgumentError(
        f"cannot draw a {type(subject).__name__}; there are pictures of {', '.join(known)}."
    )


class _Draw:
    """A picture of a tensor, descriptor, explanation, trace, dispatch table or graph.

    It also takes a profile, a memory plan, `loss.grad_fn`, or an operator and a call's arguments.
    Teach it another type with `@draw.register`, as with `functools.singledispatch`.
    """

    @overload
    def register(self, kind: type, /) -> Callable[[Painter], Painter]: ...
    @overload
    def register(self, painter: Painter, /) -> Painter: ...
    def register(self, kind_or_painter: Any, /) -> Any:
        """Decorate a function that returns the Picture of one more type."""
        return _painter.register(kind_or_painter)

    def __call__(self, subject: object, /, *args: Any, **options: Any) -> Picture:
        painter = _painter.dispatch(type(subject))
        signature = inspect.signature(painter)
        try:
            signature.bind(subject, *args, **options)
        except TypeError as error:
            names = ", ".join(list(signature.parameters)[1:]) or "none"
            raise ArgumentError(
                f"draw: {error}.\nThe options for a {type(subject).__name__} are: {names}."
            ) from None
        return painter(subject, *args, **options)

    def __repr__(self) -> str:
        return "<function draw>"


draw = _Draw()
