"""Write operators.md from the registry: `python docs/operators.py`."""

from collections import defaultdict
from pathlib import Path

import opkit as ok
from opkit.core.dtypes import REAL
from opkit.kernels.patterns.alias import Alias
from opkit.kernels.patterns.composite import Composite
from opkit.kernels.patterns.view import View

INTRODUCTION = """\
# Operators

These are the 204 aten operators of ExecuTorch's portable library, and those that PyTorch models and
scripts are written in. Names and schemas are PyTorch's, and each has a Meta kernel. Each is
[a function of `ok`](pytorch.md). `python docs/operators.py` writes this page from the registry.

| Column | Entry | Meaning |
|---|---|---|
| CPU | portable | a NumPy kernel |
| | optimized | that, and [one in C++](cpu.md) |
| CUDA | kernel, fallback | [a CUDA kernel, or a trip through the CPU](cuda-library.md) |
| all three | view | it moves no data |
| | composite | it is written over other operators |
| | alias | it is another name for an operator |
| Gradient | yes | it has a formula |
| | zero | no gradient flows through it |
| | no | backward through it raises, if its result is a float |
"""


def forms_by_definition():
    """The overloads that each definition gives, the functional one first."""
    forms = defaultdict(list)
    for name in sorted(dir(ok.ops.aten)):
        packet = getattr(ok.ops.aten, name)
        for op in (getattr(packet, overload) for overload in dir(packet)):
            forms[op.definition or op.schema.name].append(op)
    return [sorted(ops, key=lambda op: op.schema.is_mutable) for ops in forms.values()]


def always_refuses(op):
    """Whether it takes one tensor, and none of any dtype."""
    if [argument.type.kind for argument in op.schema.arguments] != ["Tensor"]:
        return False
    for dtype in REAL:
        try:
            op(ok.empty((1, 2), dtype, "meta"))
        except ok.DTypeError:
            continue
        except ok.OpkitError:  # it wants another shape
            pass
        return False
    return True


def support(op):
    """The columns CPU, CUDA and Gradient."""
    definition = op.definition
    if always_refuses(op):
        return ["always refuses: it needs a complex dtype", "", ""]
    if isinstance(definition, Alias):
        return ["alias"] * 3
    if definition is None or isinstance(definition, Alias | Composite):
        return ["composite"] * 3
    gradient = {None: "no", False: "zero", True: "yes"}[
        None if definition.gradients is None else bool(definition.gradients)
    ]
    if isinstance(definition, View):
        return ["view", "view", "zero" if gradient == "zero" else "yes"]
    is_fast = definition.has_optimized
    cpu = "optimized" if is_fast else "portable"
    return [cpu, "fallback" if op.table()["CUDA"].source == "fallback" else "kernel", gradient]


def page():
    rows = defaultdict(list)
    for first, *others in forms_by_definition():
        names = [f"`{op.name.removeprefix('aten::')}`" for op in (first, *others)]
        family = "/".join(Path(first.table()["CPU"].kernel.site.file).parts[-2:])
        rows[family].append(" | ".join(["", names[0], ", ".join(names[1:]), *support(first), ""]))
    parts = [INTRODUCTION]
    for family in sorted(rows):
        head = "| Operator | Other forms | CPU | CUDA | Gradient |\n|---|---|---|---|---|"
        lines = "\n".join(row.strip() for row in rows[family])
        parts.append(f"## `opkit/kernels/aten/{family}`\n\n{head}\n{lines}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
