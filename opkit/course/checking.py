"""What an exercise's check works with: seeded inputs, and comparisons that say what is wrong."""

import copy
import inspect
import re
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import Array
from opkit.core.tensor import Tensor

# Python and NumPy scalars are interchangeable. bool comes first, since it is also an int.
_SCALARS = {
    "a bool": bool | np.bool_,
    "an int": int | np.integer,
    "a float": float | np.floating,
}


class Wrong(BaseException):
    """The answer is wrong. Not an Exception, so that no `except` on the way swallows it."""


class Attempt:
    """One run of a check. `answer` is the learner's, and `solution` the course's own."""

    def __init__(self, name: str, answer: Any, solution: Any, seed: int) -> None:
        self.answer = answer
        self.solution = solution
        self.rng = np.random.default_rng(seed)
        self.case = ""  # what is being tried; a message about it starts with this
        self._name = name

    def call(self, *args: object, **kwargs: object) -> Any:
        """Call the answer, and remember the call for messages."""
        shown = [*map(show, args), *(f"{name}={show(value)}" for name, value in kwargs.items())]
        self.case = f"{self._name}({', '.join(shown)})"
        result = self.answer(*args, **kwargs)
        if result is ...:
            raise NotImplementedError
        return result

    def compare(self, *args: object, note: str = "", rtol: float | None = None) -> Any:
        """The answer must return what the solution does. Gives its result, for further checks."""
        wanted = self.solution(*copy.deepcopy(args))
        found = self.call(*args)
        self.expect(found, wanted, note=note, rtol=rtol)
        return found

    def expect(
        self,
        found: object,
        wanted: object,
        what: str = "the result",
        *,
        note: str = "",
        rtol: float | None = None,
    ) -> None:
        """Compare type, shape, dtype and values, in that order. `note` follows a complaint.

        Floats may differ by `rtol`, relative or absolute; by default, by what their dtype allows.
        """
        if problem := _difference(found, wanted, what, rtol):
            self.fail(f"{problem}\n{note}".rstrip())

    def expect_error(self, kind: type[Exception], action: Callable[[], object], why: str) -> None:
        """`action` must raise `kind`, because of `why`."""
        try:
            action()
        except kind as error:
            if type(error) is NotImplementedError:
                raise
        else:
            self.fail(f"it should raise {kind.__name__}: {why}")

    def require(self, holds: object, problem: str) -> None:
        """The answer is wrong, for this reason, unless `holds`."""
        if not holds:
            self.fail(problem)

    def fail(self, problem: str) -> NoReturn:
        """The answer is wrong, for this reason."""
        raise Wrong(problem)


def show(value: object) -> str:
    """A value in one short line, with no address in it."""
    if isinstance(value, Tensor):
        return f"<{value.dtype} tensor: shape {value.shape}, strides {value.strides}>"
    if isinstance(value, np.ndarray) and value.size > 8:
        return f"<{value.dtype} array: shape {value.shape}>"
    if isinstance(value, np.generic | np.dtype):
        return str(value)
    if inspect.isfunction(value):
        return value.__name__.strip("<>")
    if type(value) is list or type(value) is tuple:
        items = ", ".join([*map(show, value[:8]), *["..."] * (len(value) > 8)])
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    text = " ".join(re.sub(" at 0x[0-9a-fA-F]+", "", repr(value)).split())
    return text if len(text) <= 120 else text[:117] + "..."


def _kind(value: object) -> str:
    for name, kinds in _SCALARS.items():
        if isinstance(value, kinds):
            return name
    if isinstance(value, list | tuple):
        return "a tuple or list"
    if isinstance(value, np.dtype):
        return "a dtype"
    return "None" if value is None else f"of type {type(value).__name__}"


def _difference(found: Any, wanted: Any, what: str, rtol: float | None) -> str | None:
    kinds = _kind(found), _kind(wanted)
    if kinds[0] != kinds[1] and kinds != ("an int", "a float"):
        if found is None:
            return f"{what} is None, but should be {show(wanted)}. Is a `return` missing?"
        return f"{what} should be {kinds[1]}, but is {show(found)}, which is {kinds[0]}."
    if isinstance(wanted, Tensor | np.ndarray):
        return _array_difference(found, wanted, what, rtol)
    if isinstance(wanted, dict):
        if found.keys() != wanted.keys():
            return f"{what} has the keys {show(list(found))}, not {show(list(wanted))}."
        parts = (_difference(found[k], wanted[k], f"{what}[{k!r}]", rtol) for k in wanted)
        return next(filter(None, parts), None)
    if isinstance(wanted, list | tuple):
        same = len(found) == len(wanted)
        for place, (one, other) in enumerate(zip(found, wanted, strict=True) if same else ()):
            if problem := _difference(one, other, f"{what}[{place}]", rtol):
                if len(wanted) > 8 or _kind(one) != _kind(other) or hasattr(other, "dtype"):
                    return problem
                same = False  # a short row of plain values is clearest when shown whole
    elif kinds[1] == "a float":
        same = bool(_close(np.asarray(float(found)), np.asarray(wanted), rtol))
    else:
        same = found == wanted
    return None if same else f"{what} is {show(found)}, but should be {show(wanted)}."


def _array_difference(found: Any, wanted: Any, what: str, rtol: float | None) -> str | None:
    for fact in ("shape", "dtype", "device"):
        have, want = getattr(found, fact), getattr(wanted, fact)
        if have != want:
            return f"{what} has {fact} {have}, but should have {want}."
    if wanted.device == "meta":
        return None
    found, wanted = (x.detach().numpy() if isinstance(x, Tensor) else x for x in (found, wanted))
    places = np.argwhere(~_close(found, wanted, rtol))
    if not len(places):
        return None
    first = tuple(places[0].tolist())
    return (
        f"{what} differs in {len(places)} of {wanted.size} elements. "
        f"The first is {list(first)}: found {found[first]!s}, expected {wanted[first]!s}."
    )


def _close(found: Array, wanted: Array, rtol: float | None) -> Array:
    if wanted.dtype.kind != "f" and wanted.dtype != dtypes.bfloat16:
        return np.asarray(found == wanted)
    if rtol is None:
        rtol = {"float64": 1e-9, "float32": 1e-5, "float16": 2e-3}.get(wanted.dtype.name, 2e-2)
    pair = found.astype(np.float64), wanted.astype(np.float64)
    return np.asarray(np.isclose(*pair, rtol=rtol, atol=rtol, equal_nan=True))
