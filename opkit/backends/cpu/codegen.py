"""The C++ of a loop's innermost row, and the headers that every CPU kernel starts with."""

import functools
import re
from pathlib import Path

from opkit.backends import sources
from opkit.backends.loop_ir import Loop, Step, c_type, cast, statements, step_function, stored
from opkit.core import dtypes

FOLDER = Path(__file__).parent
# Calls of the functions that have a quick path and a careful one: see `Quick` in maths/basics.h.
_TWO_PATHS = re.compile(r"\bok::(sin|cos|tan|fmod|remainder|floor_divide)\(")
# Each builds on those before it.
_MATHS = ("basics", "exponentials", "logarithms", "trigonometry", "erf", "division")


def own_file(name: str) -> str:
    """The text of a C++ file in this folder."""
    return sources.read(FOLDER / name)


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


def _takes_path(step: Step) -> bool:
    return step.compute in dtypes.FLOATS and bool(_TWO_PATHS.search(step.expression))


def _step_function(number: int, step: Step) -> str:
    if not _takes_path(step):
        return step_function(number, step)
    function = step_function(number, step, "OK_Path OK_path")
    return "template <class OK_Path>\n" + _TWO_PATHS.sub(r"\g<0>OK_path, ", function)


def generate(loop: Loop, access: tuple[str, ...]) -> str:
    """The source, less the headers. `access` is "Dense", "Repeated" or "Strided" per operand."""
    cursors = [
        f"const ok::{how}<{c_type(stored(dtype))}> a{k}(address[{k}], step[{k}]);"
        for k, (how, dtype) in enumerate(zip(access, loop.operands, strict=True))
    ]
    paths = ["path" if _takes_path(step) else "" for step in loop.steps]
    body = statements(loop, [f"a{k}[i]" for k in range(len(loop.inputs))], paths)
    opening, closing = "OK_INDEPENDENT for (ok::int64 i = 0; i < n; ++i) {", "}"
    if any(paths):
        opening = "ok::in_blocks(n, [&](auto path, bool is_trial, ok::int64 i) OK_INLINED {"
        closing = "});"
        body.append("if (is_trial) return;")
    for k, (value, dtype) in enumerate(loop.outputs, len(loop.inputs)):
        body.append(f"a{k}[i] = {cast(f'v{value}', dtype)};")
    return "\n".join(
        [
            *(_step_function(k, step) for k, step in enumerate(loop.steps)),
            "OK_EXPORT void row(const ok::int64* address, const ok::int64* step, ok::int64 n) {",
            *(f"  {line}" for line in cursors),
            f"  {opening}",
            *(f"    {line}" for line in body),
            f"  {closing}\n}}\n",
        ]
    )
