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

Most also have an `out=` overload, and the pointwise ones an in-place form. Print `ok.ops.aten.NAME`
for an operator's schemas. A name has its overload here only where its overloads differ.

A kernel is *portable* if it is only NumPy, and *optimized* if it has [C++](cpu.md) too. One without
a *CUDA* kernel [falls back to the CPU](gpu.md). Backward through one with *no gradient* raises, if
its result is a float. A *composite* gets all of these from the operators that it calls.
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
    definition = op.definition
    if always_refuses(op):
        return "always refused, for lack of complex dtypes"
    if isinstance(definition, Alias):
        return "other names for an operator"
    if definition is None or isinstance(definition, Composite):
        return "composites"
    if isinstance(definition, View):
        return "views"
    facts = ["optimized" if definition.has_optimized else "portable"]
    facts += ["CUDA"] * (op.table()["CUDA"].source != "fallback")
    return ", ".join(facts + ["no gradient"] * (definition.gradients is None))


def page():
    kinds = defaultdict(dict)  # by family and name, then by overload
    for op, *_ in forms_by_definition():
        file = Path(op.table()["CPU"].kernel.site.file)
        family = file.name if file.parent.name == "aten" else f"{file.parent.name}/"
        name = op.name.removeprefix("aten::")
        kinds[family, name.partition(".")[0]][name] = support(op)
    listed = defaultdict(lambda: defaultdict(list))
    for (family, stem), overloads in kinds.items():
        is_uniform = len(set(overloads.values())) == 1
        for name, kind in (
            {stem: min(overloads.values())}.items() if is_uniform else overloads.items()
        ):
            listed[family][kind].append(f"`{name}`")
    parts = [INTRODUCTION]
    for family, groups in sorted(listed.items()):
        lines = [
            f"- {kind[0].upper()}{kind[1:]}: {', '.join(groups[kind])}" for kind in sorted(groups)
        ]
        parts.append("\n".join([f"## `opkit/kernels/aten/{family}`", "", *lines, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
