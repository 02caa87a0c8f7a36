"""Code that reproduces a failure without the checker. Whatever came from a user is quoted."""

import keyword
import math
import sys
from collections.abc import Callable, Mapping

import numpy as np

from opkit.core.dtypes import Array
from opkit.dispatch.nested import Path
from opkit.testing.checker import execute
from opkit.testing.checker.cases import Case, StridedData, is_float
from opkit.testing.checker.execute import Result
from opkit.testing.checker.op_info import OpInfo

# Values that code cannot import or spell, such as a lambda. A reproduction reads them from here.
kept: dict[str, object] = {}
MOST_WRITTEN_OUT = 100_000  # elements; a larger array is kept too

_TAKEN = {"ok", "np", "op", "result", "expected", "before", "call", "fill", "nan", "inf", "kept"}
_TAKEN |= {"abs", "len", "gradient"}
_HELPERS = ("assert_close", "assert_equal", "guarded_memory")
_IMPORTS = {
    "nan": "from math import inf, nan",
    "inf": "from math import inf, nan",
    "np.": "import numpy as np",
    "ok.": "import opkit as ok",
    "kept[": "from opkit.testing.checker.reproduce import kept",
}


class Script:
    """The pieces of a program that makes one call."""

    taken = frozenset(_TAKEN)  # names that no argument's variable may have
    grad = "ok.grad({})"

    def __init__(self, info: OpInfo, case: Case, device: str, library: str) -> None:
        self.info = info
        self.case = case
        self.device = device
        self.library = library

    def variable(self, name: str) -> str:
        is_free = name.isidentifier() and not keyword.iskeyword(name) and name not in self.taken
        return name if is_free else f"argument{list(self.info.types).index(name)}"

    def at(self, path: Path, result: str = "result") -> str:
        """The expression for an operand or a result."""
        head = self.variable(path[0]) if path[0] else result
        return head + "".join(f"[{index!r}]" for index in path[1:])

    def setup(self, device: str | None = None) -> list[str]:
        """A line for each argument that holds tensors."""

        def line(name: str) -> str:
            def made(values: Array) -> str:
                return self.operand(name, values, device or self.device)

            return f"{self.variable(name)} = {literal(self.case.args[name], made)}"

        return [line(name) for name in dict(self.case.arrays())]

    def tensor(self, values: Array, device: str | None = None) -> str:
        return tensor_code(values, device or self.device)

    def operand(self, name: str, values: Array, device: str) -> str:
        """A tensor of the argument `name`, in its layout."""
        return _placed(execute.place(self.info, self.case, name, values), values, device)

    def option(self, name: str, value: object) -> str:
        """An argument that holds no tensors."""
        return literal(value)

    def call(self, device: str | None = None, instead: Mapping[str, str] | None = None) -> str:
        tensors = dict(self.case.arrays())
        texts = {
            name: self.variable(name) if name in tensors else self.option(name, value)
            for name, value in self.case.args.items()
        } | dict(instead or {})
        if not tensors and texts.get("device") == "None":
            texts["device"] = repr(device or self.device)
        parts = []
        for argument in self.info.schema.arguments:
            name, text = argument.name, texts[argument.name]
            if not argument.kwarg_only:
                parts.append(text)
            elif argument.default_text is None or text != self.option(name, argument.default):
                is_word = name.isidentifier() and not keyword.iskeyword(name)
                parts.append(f"{name}={text}" if is_word else f"**{{{name!r}: {text}}}")
        return f"op({', '.join(parts)})"

    def run(self) -> list[str]:
        return [*self.setup(), f"result = {self.call()}"]

    def program(self, lines: list[str]) -> str:
        """The lines, after the imports that they need and the operator."""
        op = self.info.op
        found = [f"op = ok.find_op({op.name!r})"] if op else function_code(self.info.function)
        if self.library != "portable":
            lines = inside(f"ok.kernel_library({self.library!r})", lines)
        body = "\n".join([*found, *lines])
        imports = [*dict.fromkeys(line for word, line in _IMPORTS.items() if word in body)]
        if helpers := [name for name in _HELPERS if f"{name}(" in body]:
            imports.append(f"from opkit.testing import {', '.join(helpers)}")
        return "\n".join([*imports, body])

    def assert_close(self, result: Result, expected: Array, rtol: float, atol: float) -> list[str]:
        found = self.at(result.path)
        actual = found if result.tensor is not None else f"np.array({found})"
        return [
            f"expected = {tensor_code(expected)}",
            f"assert_close({actual}, expected, rtol={rtol!r}, atol={atol!r})",
        ]

    def has_nan(self, name: str) -> str:
        return f"np.isnan(np.array({name})).any()"

    def state(self, name: str) -> str:
        """All that a call could change about a tensor."""
        return f"({name}.descriptor, {name}.offset, {name}.storage.numpy().tobytes())"

    def overlaps(self, result: str, name: str) -> str:
        return f"{result}.storage.may_overlap({name}.storage)"

    def stray_write(self, name: str, slot: int, held: str) -> list[str]:
        """Lines that fail if the call changes this element of a tensor's storage."""
        return [*self.run(), f"assert {name}.storage.numpy({name}.dtype)[{slot}] == {held}"]

    def overrun(self) -> list[str]:
        """Lines that fail if the call writes outside an allocation."""
        return inside(f"guarded_memory(device={self.device!r})", self.run())

    def with_two_fills(self, outs: list[str], result: Result) -> list[str]:
        """Lines that fail if the result depends on what new memory and `outs` held."""
        body = [*self.setup(), *(f"{out}.fill_(fill)" for out in outs)]
        body += [f"result = {self.call()}", f"return {self.at(result.path)}"]
        return [
            "def call(fill):",
            f"    with guarded_memory(fill{'' if self.device == 'cpu' else f', {self.device!r}'}):",
            *(f"        {line}" for line in body),
            f"assert_equal(call({execute.FILL}), call(0))",
        ]


def inside(block: str, lines: list[str]) -> list[str]:
    return [f"with {block}:", *(f"    {line}" for line in lines)]


def function_code(function: object) -> list[str]:
    module, name = (str(getattr(function, key, "")) for key in ("__module__", "__name__"))
    is_global = getattr(sys.modules.get(module), name, None) is function
    if is_global and all(map(str.isidentifier, [name, *module.split(".")])):
        return [f"from {module} import {name} as op"]
    return [f"op = {keep(function)}"]


def keep(value: object) -> str:
    name = str(getattr(value, "__name__", type(value).__name__))
    key = next((key for key, each in kept.items() if each is value), name)
    while kept.setdefault(key, value) is not value:
        key = f"{name} {len(kept)}"
    return f"kept[{key!r}]"


def tensor_code(values: Array, device: str = "cpu") -> str:
    where = "" if device == "cpu" else f", {device!r}"
    if not values.size or device == "meta":
        return f"ok.empty({values.shape}, {values.dtype.name!r}{where})"
    data = numbers(values) if values.size <= MOST_WRITTEN_OUT else keep(values)
    return f"ok.tensor({data}, {values.dtype.name!r}{where})"


def numbers(values: Array) -> str:
    """Nested lists, with the fewest digits that give the same values back."""
    if values.ndim:
        return f"[{', '.join(numbers(np.asarray(row)) for row in values)}]"
    if values.dtype == np.float32:
        return repr(float(str(values)))
    return repr(float(values) if is_float(values) else values.item())


def _placed(placed: StridedData, values: Array, device: str) -> str:
    descriptor = placed.descriptor
    if descriptor.is_contiguous and len(placed.memory) == values.size:
        return tensor_code(values, device)
    memory, lens, strides = tensor_code(placed.memory, device), descriptor.lens, descriptor.strides
    if min(map(int, strides), default=0) >= 0:
        return f"{memory}.as_strided({lens}, {strides}, {placed.offset})"
    backwards = f"ok.TensorDescriptor({values.dtype.name!r}, {lens}, strides={strides})"
    return f"ok.Tensor({backwards}, {memory}.storage, {placed.offset}, 'static')"


def literal(value: object, made: Callable[[Array], str] = tensor_code) -> str:
    if isinstance(value, np.ndarray):
        return made(value)
    if type(value) is list or type(value) is tuple:
        items = ", ".join(literal(item, made) for item in value)
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    if type(value) is dict:
        pairs = (f"{literal(key)}: {literal(item, made)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, np.dtype):
        return repr(value.name)
    if isinstance(value, str):
        return str.__repr__(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(float(value))
    return repr(value) if type(value) in (bool, int, float, type(None)) else keep(value)
