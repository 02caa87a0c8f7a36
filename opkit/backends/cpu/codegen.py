"""C++ for one elementwise loop: any number of inputs, a list of expressions, and outputs."""

import functools
import re
from importlib import resources
from typing import NamedTuple

from opkit.core import dtypes
from opkit.core.dtypes import DType

# What a schema allows as an argument's name, but C++ or the generated code has taken.
_RESERVED = re.compile(
    r"""T | OK_\w* | _[_A-Z]\w* | align(as|of) | (and|not|or|xor)(_eq)? | asm | auto | bit(and|or)
    | bool | break | case | catch | w?char(\d*_t)? | class | compl | const(expr)? | continue
    | (const|dynamic|reinterpret|static)_cast | decltype | default | delete | do | double | else
    | enum | explicit | export | extern | false | float | for | friend | goto | if | inline | int
    | long | mutable | namespace | new | noexcept | nullptr | operator | private | protected
    | public | register | return | short | (un)?signed | sizeof | static(_assert)? | struct
    | switch | template | this | thread_local | throw | true | try | type(def|id|name) | union
    | using | virtual | void | volatile | while""",
    re.VERBOSE,
)
_UNQUALIFIED_NAME = re.compile(r"(?<![\w.])(?<!::)[^\W\d]\w*")
# Calls of the functions that have a quick path and a careful one: see `Quick` in maths/basics.h.
_TWO_PATHS = re.compile(r"\bok::(sin|cos|tan|fmod|remainder|floor_divide)\(")
# Each builds on those before it.
_MATHS = ("basics", "exponentials", "logarithms", "trigonometry", "erf", "division")


class Parameter(NamedTuple):
    """A name in an expression. Values are numbered: first the inputs, then the steps' results."""

    name: str
    value: int
    casts: tuple[DType, ...]  # applied in turn; the last is the type that the expression sees


class Step(NamedTuple):
    """A pure C expression. In it, `T` is the compute type."""

    expression: str
    parameters: tuple[Parameter, ...]
    compute: DType
    result: DType


class Loop(NamedTuple):
    inputs: tuple[DType, ...]
    steps: tuple[Step, ...]
    outputs: tuple[tuple[int, DType], ...]  # which value is stored, and as what

    @property
    def operands(self) -> tuple[DType, ...]:
        return (*self.inputs, *(dtype for _, dtype in self.outputs))


@functools.cache
def own_file(name: str) -> str:
    """The text of a C++ file in this folder."""
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def headers(with_maths: bool = True) -> str:
    """What a source starts with."""
    maths = [f"maths/{name}.h" for name in (_MATHS if with_maths else _MATHS[:1])]
    return "".join(map(own_file, ("prelude.h", *maths, "job.h", "loop.h")))


def maths_calls(loop: Loop) -> int:
    """How often it uses `maths/`, whose functions take longest both to compile and to run."""
    text = " ".join(step.expression for step in loop.steps)
    return sum(name not in _simple_names() for name in re.findall(r"ok\s*::\s*(\w+)", text))


@functools.cache
def _simple_names() -> set[str]:
    declared = r"(?:OK_INLINE \w+|using|struct|constexpr T) (\w+)"
    return set(re.findall(declared, own_file("prelude.h")))


def c_type(dtype: DType) -> str:
    """The prelude's name for it."""
    return "bool" if dtype == dtypes.bool_ else f"ok::{dtype.name}"


def _stored_type(dtype: DType) -> str:
    # Borrowed memory may hold any byte for True, which a C++ bool must not.
    return c_type(dtypes.uint8 if dtype == dtypes.bool_ else dtype)


def _cast(text: str, *chain: DType) -> str:
    for dtype in dict.fromkeys(chain):
        text = f"ok::to<{c_type(dtype)}>({text})"
    return text


def _takes_path(step: Step) -> bool:
    return step.compute in dtypes.FLOATS and bool(_TWO_PATHS.search(step.expression))


def step_function(number: int, step: Step, takes_path: bool = False) -> str:
    names = [parameter.name for parameter in step.parameters]
    safe = {name: f"arg_{name}" for name in names if _RESERVED.fullmatch(name)}
    while set(safe.values()) & set(names):
        safe = {name: f"{other}_" for name, other in safe.items()}
    parameters = [f"{c_type(p.casts[-1])} {safe.get(p.name, p.name)}" for p in step.parameters]
    expression = _UNQUALIFIED_NAME.sub(lambda name: safe.get(name[0], name[0]), step.expression)
    head = "template <class OK_Path>\n" if takes_path else ""
    if takes_path:
        parameters.insert(0, "OK_Path OK_path")
        expression = _TWO_PATHS.sub(r"\g<0>OK_path, ", expression)
    return (
        f"{head}OK_INLINE auto step{number}({', '.join(parameters)}) {{\n"
        f"  using T = {c_type(step.compute)};\n"
        f"  return {expression};\n}}\n"
    )


def _statements(loop: Loop) -> list[str]:
    count = len(loop.inputs)
    lines = [f"const auto v{k} = {_cast(f'a{k}[i]', t)};" for k, t in enumerate(loop.inputs)]
    for number, step in enumerate(loop.steps):
        values = [_cast(f"v{p.value}", *p.casts) for p in step.parameters]
        arguments = ", ".join(["path", *values] if _takes_path(step) else values)
        lines.append(
            f"const auto v{count + number} = {_cast(f'step{number}({arguments})', step.result)};"
        )
    if any(map(_takes_path, loop.steps)):
        lines.append("if (is_trial) return;")
    for k, (value, dtype) in enumerate(loop.outputs, count):
        lines.append(f"a{k}[i] = {_cast(f'v{value}', dtype)};")
    return lines


def generate(loop: Loop, access: tuple[str, ...]) -> str:
    """The source, less the headers. `access` is "Dense", "Repeated" or "Strided" per operand."""
    cursors = [
        f"const ok::{how}<{_stored_type(dtype)}> a{k}(address[{k}], step[{k}]);"
        for k, (how, dtype) in enumerate(zip(access, loop.operands, strict=True))
    ]
    opening, closing = "OK_INDEPENDENT for (ok::int64 i = 0; i < n; ++i) {", "}"
    if any(map(_takes_path, loop.steps)):
        opening = "ok::in_blocks(n, [&](auto path, bool is_trial, ok::int64 i) OK_INLINED {"
        closing = "});"
    return "\n".join(
        [
            *(step_function(k, step, _takes_path(step)) for k, step in enumerate(loop.steps)),
            "OK_EXPORT void row(const ok::int64* address, const ok::int64* step, ok::int64 n) {",
            *(f"  {line}" for line in cursors),
            f"  {opening}",
            *(f"    {line}" for line in _statements(loop)),
            f"  {closing}\n}}\n",
        ]
    )
