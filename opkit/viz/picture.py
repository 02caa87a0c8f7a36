"""A picture, which is an image for people and an exact text for terminals and tests."""

import base64
import inspect
import os
from collections.abc import Callable
from functools import singledispatch
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.core.locks import cached_property
from opkit.viz import style
from opkit.viz.style import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MimeBundle: TypeAlias = tuple[dict[str, object], dict[str, object]]  # Jupyter's data and metadata

_SCREEN_DPI = 96  # the size it is shown at, so that it stays sharp on a dense screen
_FORMATS = (".png", ".svg", ".pdf", ".txt")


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
        """The image, as the bytes of a PNG file."""
        return self._render("png")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as .png, .svg, .pdf or .txt, whichever `path` ends in."""
        file = Path(path)
        suffix = file.suffix.lower()
        if suffix not in _FORMATS:
            raise InvalidValueError(
                f"a picture is saved as {', '.join(_FORMATS)}; found {file.name!r}."
            )
        if suffix == ".txt":
            data = f"{self.text}\n".encode()
        else:
            data = self.png if suffix == ".png" else self._render(suffix[1:])
        file.write_bytes(data)  # only now, so that a failure in painting loses no file

    def _render(self, kind: str) -> bytes:
        from opkit.viz.figure import render  # matplotlib is slow to import

        return render(self._paint, kind)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> MimeBundle:
        image, size = base64.b64encode(self.png).decode(), {"width": screen_width(self.png)}
        return {"image/png": image, "text/plain": self.text}, {"image/png": size}

    def __repr__(self) -> str:
        return self.text


def screen_width(png: bytes) -> int:
    """How wide to show a picture's image, in CSS pixels."""
    return int.from_bytes(png[16:20], "big") * _SCREEN_DPI // style.DPI  # a PNG's width field


Painter = TypeVar("Painter", bound=Callable[..., Picture])


@singledispatch
def _painter(subject: object, /, *args: object, **options: object) -> Picture:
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

    def __call__(self, subject: object, /, *args: object, **options: object) -> Picture:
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
