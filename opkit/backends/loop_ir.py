"""An elementwise loop as data, and the C++ for one turn of it. The CPU and CUDA share both.

One pointwise operator is a loop of one step. A chain that a graph has fused is a longer one.
"""

import itertools
import re
from collections.abc import Sequence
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

    @property
    def name(self) -> str:
        return f"loop[{'; '.join(step.expression for step in self.steps) or 'copy'}]"


def single_step(step: Step, inputs: Sequence[DType], out: DType) -> Loop:
    """The loop that stores the result of one step."""
    return Loop(tuple(inputs), (step,), ((len(inputs), out),))


def c_type(dtype: DType) -> str:
    """The prelude's name for it."""
    return "bool" if dtype == dtypes.bool_ else f"ok::{dtype.name}"


def stored(dtype: DType) -> DType:
    """What a pointer points at. Borrowed memory may hold any byte for True; a C++ bool must not."""
    return dtypes.uint8 if dtype == dtypes.bool_ else dtype


def cast(text: str, *chain: DType) -> str:
    """The C++ that converts `text` to each dtype in turn."""
    for dtype, _ in itertools.groupby(chain):
        text = f"ok::to<{c_type(dtype)}>({text})"
    return text


def step_function(number: int, step: Step, first_parameter: str = "") -> str:
    """The function `step<number>`, with each name that C++ has taken replaced by a free one."""
    names = [parameter.name for parameter in step.parameters]
    safe = {name: f"arg_{name}" for name in names if _RESERVED.fullmatch(name)}
    while set(safe.values()) & set(names):
        safe = {name: f"{other}_" for name, other in safe.items()}
    parameters = [f"{c_type(p.casts[-1])} {safe.get(p.name, p.name)}" for p in step.parameters]
    expression = _UNQUALIFIED_NAME.sub(lambda name: safe.get(name[0], name[0]), step.expression)
    signature = ", ".join(filter(None, [first_parameter, *parameters]))
    return (
        f"OK_INLINE auto step{number}({signature}) {{\n"
        f"  using T = {c_type(step.compute)};\n"
        f"  return {expression};\n}}\n"
    )


def statements(loop: Loop, loads: Sequence[str], first_arguments: Sequence[str] = ()) -> list[str]:
    """The lines that compute the values `v0`, `v1` and so on. `loads` reads each input's element.

    A step whose function has a `first_parameter` gets its entry of `first_arguments` for it.
    """
    values = [cast(load, dtype) for load, dtype in zip(loads, loop.inputs, strict=True)]
    for number, step in enumerate(loop.steps):
        arguments = [*first_arguments[number : number + 1]]
        arguments += [cast(f"v{p.value}", *p.casts) for p in step.parameters]
        values.append(cast(f"step{number}({', '.join(filter(None, arguments))})", step.result))
    return [f"const auto v{number} = {value};" for number, value in enumerate(values)]
