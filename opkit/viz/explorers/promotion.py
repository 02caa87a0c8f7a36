"""The explorer of promotion: two operands, the dtype that they give, why, and what NumPy gives."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opkit.core import dtypes
from opkit.core.creation import empty
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import DType
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError, OpkitError
from opkit.core.promotion import category, number_dtype, promote
from opkit.core.tensor import Tensor
from opkit.viz import style
from opkit.viz.canvas import BoxStyle, Canvas
from opkit.viz.explorers.controls import Choice
from opkit.viz.explorers.explorer import Scene
from opkit.viz.picture import Picture

_KINDS = _TENSOR, _SCALAR, _NUMBER = "tensor", "0-dim tensor", "Python number"  # the tiers
_NUMBERS = {"bool": True, "int": 1, "float": 1.0}  # in the order of the categories
_DTYPES = [dtype.name for dtype in dtypes.REAL]
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
}
_REFUSED = "refused"
_CELL, _LANE, _SMALL = 50, 30, 8.0


class _Operand(NamedTuple):
    kind: str
    name: str  # of its dtype, or of a Python number's type

    @property
    def dtype(self) -> DType:
        is_number = self.kind == _NUMBER
        return number_dtype(_NUMBERS[self.name]) if is_number else dtypes.as_dtype(self.name)

    def example(self, make: Callable[[tuple[int, ...], DType], Any]) -> Any:
        """The number itself, or `make(shape, dtype)`."""
        if self.kind == _NUMBER:
            return _NUMBERS[self.name]
        return make((2,) if self.kind == _TENSOR else (), self.dtype)

    def __str__(self) -> str:
        return f"Python {self.name}" if self.kind == _NUMBER else f"{self.name} {self.kind}"


def is_operand(value: object) -> bool:
    """Whether it is a tensor, a descriptor, a number, a dtype or a dtype's name."""
    kinds = Tensor | TensorDescriptor | int | float | np.generic | np.dtype | str | type
    return isinstance(value, kinds)


def _operand(value: object) -> _Operand:
    if not is_operand(value):
        found = type(value).__name__
        raise ArgumentError(f"an operand is a tensor, a dtype or a number, found {found}.")
    if isinstance(value, Tensor | TensorDescriptor):
        return _Operand(_TENSOR if value.shape else _SCALAR, dtypes.tensor_dtype(value.dtype).name)
    if isinstance(value, np.generic) and not isinstance(value, str):  # as the dispatcher takes it
        value = value.item()
    if isinstance(value, int | float):
        return _Operand(_NUMBER, list(_NUMBERS)[category(number_dtype(value))])
    return _Operand(_TENSOR, dtypes.tensor_dtype(value).name)


class PromotionScene(Scene):
    """Both answers come from making the call: opkit's on "meta", and NumPy's on two elements."""

    def __init__(self, a: object, b: object, /) -> None:
        self.controls = {}
        self._dtypes_before: dict[str, DType] = {}  # of each operand, when it became a number
        for name, operand in (("a", _operand(a)), ("b", _operand(b))):
            self.controls[f"{name}_kind"] = Choice(name, operand.kind, options=_KINDS)
            options = list(_NUMBERS) if operand.kind == _NUMBER else _DTYPES
            self.controls[name] = Choice("of type", operand.name, beside=True, options=options)
        self.controls["op"] = Choice("operator", "+", options=list(_OPERATORS))

    def changed(self, name: str) -> None:
        """An operand keeps its category. After a turn as a number, it gets its dtype back too."""
        operand = name.removesuffix("_kind")
        control = self.controls[operand]
        if name == operand or not isinstance(control, Choice):
            return
        if self[name] == _NUMBER:
            dtype = dtypes.as_dtype(control.value)
            self._dtypes_before = self._dtypes_before | {operand: dtype}
            control.options, control.value = list(_NUMBERS), list(_NUMBERS)[category(dtype)]
        elif control.options != _DTYPES:
            usual = number_dtype(_NUMBERS[control.value])
            before = self._dtypes_before.get(operand, usual)
            dtype = before if category(before) == category(usual) else usual
            control.options, control.value = _DTYPES, dtype.name

    def draw(self) -> Picture:
        a, b = (_Operand(self[f"{name}_kind"], self[name]) for name in "ab")
        if a.kind == b.kind == _NUMBER:
            raise InvalidValueError("Python works on two numbers itself. Make one a tensor.")
        sign = self["op"]
        common = promote(
            each.example(lambda n, dtype: TensorDescriptor(dtype, n)) for each in (a, b)
        )
        (ours, refusal), theirs = _opkit_result(sign, a, b), _numpy_result(sign, a, b)
        why = refusal or common.why + _operator_note(sign, common.dtype.name, ours)
        contrast = _contrast(a, b, common.dtype, ours, theirs)
        canvas, lines = Canvas(), [f"{a} {sign} {b}: {ours}", f"why: {why}", f"NumPy: {contrast}"]
        canvas.text(0, 0, lines[0], bold=True)
        _tiers(canvas, {"a": a, "b": b}, common.dtype)
        _answers(canvas, ours, theirs)
        for line in lines[1:]:
            canvas.paragraph(line, columns=100)
        return canvas.picture("\n".join(lines + _every_b(canvas, sign, a, b)))


def _opkit_result(sign: str, a: _Operand, b: _Operand) -> tuple[str, str]:
    """The result's dtype, and the reason if there is none."""
    operands = [each.example(lambda shape, dtype: empty(shape, dtype, "meta")) for each in (a, b)]
    try:
        return _OPERATORS[sign](*operands).dtype.name, ""
    except DTypeError as error:
        return _REFUSED, " ".join(str(error).splitlines())
    except OpkitError as error:
        raise error.within(f"{a} {sign} {b}") from None


def _numpy_result(sign: str, a: _Operand, b: _Operand) -> str | None:
    if dtypes.bfloat16 in (a.dtype, b.dtype):
        return None
    try:
        return str(_OPERATORS[sign](a.example(np.ones), b.example(np.ones)).dtype)
    except TypeError:
        return _REFUSED


def _operator_note(sign: str, common: str, result: str) -> str:
    if sign == "<":
        return f"; they are compared in {common}, and a comparison gives {result}"
    return f"; {sign} lifts that to {result}" * (result != common)


def _contrast(a: _Operand, b: _Operand, common: DType, ours: str, theirs: str | None) -> str:
    if theirs is None:
        return "it has no bfloat16"
    if _REFUSED in (ours, theirs):
        return "refused too" if ours == theirs else f"{theirs}, since it has its own rule for bool"
    wide = np.result_type(a.example(np.ones), b.example(np.ones))
    if ours == theirs:
        return "the same" + f", but it compares in {wide}" * (ours == "bool" and wide != common)
    if category(wide) < category(dtypes.as_dtype(theirs)):
        return f"{theirs}, which is what it divides integers in"
    if _NUMBER in (a.kind, b.kind):
        return f"{theirs}, since that is its default float"
    if a.kind != b.kind and category(a.dtype) == category(b.dtype):
        return f"{theirs}, since there a 0-dim array counts as much as any other"
    return f"{theirs}, since it looks for a float that is wide enough for the integer"


def _tiers(canvas: Canvas, operands: dict[str, _Operand], common: DType) -> None:
    """A lane for each tier. An arrow leads from each operand that counts to the common dtype."""
    top, right = 16.0, 330.0
    best = min(_KINDS.index(each.kind) for each in operands.values())
    first = next(each for each in operands.values() if each.kind == _KINDS[best])
    for tier, kind in enumerate(_KINDS):
        canvas.box(0, top + tier * _LANE, right, _LANE, fill=style.PAPER)
        canvas.text(6, top + (tier + 0.5) * _LANE, f"{tier + 1}. {kind}s", size=_SMALL)
    middle = top + 1.5 * _LANE
    for place, (name, each) in enumerate(operands.items()):
        x, y = 112 + 108 * place, top + (_KINDS.index(each.kind) + 0.5) * _LANE
        counts = each.kind == first.kind or category(each.dtype) > category(first.dtype)
        fill, edge = (style.PALE_BLUE, style.BLUE) if counts else (style.PANEL, style.RULE)
        canvas.box(x, y - 12, 100, 24, fill=fill, edge=edge, weight=1)
        canvas.text(x + 50, y - 5, f"{name}: {each.name}", align="center", bold=counts)
        note = "counts" if counts else "does not count"
        canvas.text(x + 50, y + 6, note, align="center", size=7, colour=style.MUTED)
    canvas.line([(right, middle), (right + 18, middle)], colour=style.BLUE, weight=1.3, arrow=True)
    _box(canvas, right + 18, middle, "promoted to", common.name, style.PANEL)


def _answers(canvas: Canvas, ours: str, theirs: str | None) -> None:
    x, middle = canvas.right + 18, 16 + 1.5 * _LANE
    canvas.line([(x - 18, middle), (x, middle)], colour=style.BLUE, weight=1.3, arrow=True)
    _box(canvas, x, middle, "result", ours, style.PALE_BLUE)
    if theirs not in (None, ours):
        _box(canvas, x, middle + 32, "but in NumPy", str(theirs), style.PALE_ORANGE)


def _box(canvas: Canvas, x: float, y: float, note: str, text: str, fill: str) -> None:
    canvas.box(x, y - 13, 67, 26, fill=fill, edge=style.MUTED, weight=1)
    canvas.text(x + 33.5, y - 6, note, align="center", size=7, colour=style.MUTED)
    canvas.text(x + 33.5, y + 5, text, align="center", bold=True)


def _every_b(canvas: Canvas, sign: str, a: _Operand, b: _Operand) -> list[str]:
    """The result for each type that b could have. Returns its text form."""
    heading = f"with any other {b.kind} as b (NumPy's in brackets, where it differs)"
    canvas.text(0, canvas.bottom + 18, heading, size=_SMALL, colour=style.MUTED)
    top, parts = canvas.bottom + 16, []
    for place, name in enumerate(_NUMBERS if b.kind == _NUMBER else _DTYPES):
        other, x = b._replace(name=name), (place + 0.5) * _CELL
        ours, theirs = _opkit_result(sign, a, other)[0], _numpy_result(sign, a, other)
        instead = "" if theirs in (None, ours) else f"({theirs})"
        look: BoxStyle = {"edge": style.INK, "weight": 2.2} if other == b else {}
        look["fill"] = style.PALE_ORANGE if instead else style.PAPER
        canvas.text(x, top - 8, name, align="center", size=_SMALL, bold=True)
        canvas.box(x - _CELL / 2, top, _CELL, 26, **look)
        canvas.text(x, top + (8.5 if instead else 13), ours, align="center", size=_SMALL)
        canvas.text(x, top + 19, instead, align="center", size=6.5)
        parts.append(f"  {name:>8}: {ours} {instead}".rstrip())
    return [heading, *parts]
