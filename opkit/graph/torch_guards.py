"""What `torch.export` assumed about a program's inputs, as guards over opkit's names for them.

Export keeps it in three places: the inputs' symbolic lengths, `range_constraints`, and Python
source for every other branch that the model took on a size.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opkit.core.errors import UnsupportedError
from opkit.graph.signature import Guard
from opkit.graph.sizes import names_in

if TYPE_CHECKING:
    import sympy
    from torch.export import ExportedProgram

# Export traces every dynamic length as 2 or more, yet its own programs accept 0 and 1.
_LEAST_TRACED = 2
_CALLS = {
    **dict.fromkeys(("max", "torch.sym_max"), "max({all})"),
    **dict.fromkeys(("min", "torch.sym_min"), "min({all})"),
    **dict.fromkeys(("int", "math.trunc", "torch.sym_int"), "int({0})"),
    **dict.fromkeys(("float", "torch.sym_float"), "float({0})"),
    **dict.fromkeys(("math.sqrt", "torch._sym_sqrt"), "({0}) ** 0.5"),
    "math.floor": "int(({0}) // 1)",
    "math.ceil": "-int(-({0}) // 1)",
    "math.log2": "log2({0})",
    "round": "round({0})",
    "abs": "max({0}, -({0}))",
    "torch.sym_not": "not ({0})",
    "torch.sym_ite": "({1}) if ({0}) else ({2})",
    "cast_symbool_to_symint_guardless": "1 if ({0}) else 0",
}
_PLAIN = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Constant),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.USub, ast.Not),
    *(ast.BitAnd, ast.BitOr, ast.BitXor),
    *(ast.And, ast.Or, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)
_STRIDES = re.compile(r"\.(stride|storage_offset)\(")
_MOST_MULTIPLIED = 8  # a higher power is left to floats


class Size(NamedTuple):
    """An input's length, or with no axis an int input: our name for it, and export's expression."""

    name: str
    input: str
    axis: int | None
    expr: "sympy.Expr | None"  # None for a fixed length, whose name is its number


def guards_of(programs: Sequence["ExportedProgram"], sizes: Sequence[Size]) -> tuple[Guard, ...]:
    """For a program and its decomposed form, which may have more guards, or have lost some.

    `sizes` lists every length of the last one's inputs, and every dynamic int, in order.
    """
    # A graph's values have no strides, so neither has what it computes from them.
    code = [text for each in programs for text in each._guards_code if not _STRIDES.search(text)]
    program = programs[-1]
    sources = {size.name: (size.input, size.axis) for size in reversed(sizes)}
    order = {size.input: place for place, size in enumerate(sizes)}
    by_source = {
        path if size.axis is None else f"{path}.size()[{size.axis}]": size.name
        for path, name in _input_paths(program, code)
        for size in sizes
        if size.input == name
    }
    found = [*_ranges(program, sizes), *_relations(sizes)]
    found += [_translated(text, by_source) for text in code]
    guards = []
    for holds in dict.fromkeys(found):
        if read := {name: sources[name] for name in sorted(names_in(holds))}:
            last = max((source for source, _ in read.values()), key=order.__getitem__)
            guards.append(Guard(holds, read, last))
    return tuple(guards)


def _ranges(program: "ExportedProgram", sizes: Sequence[Size]) -> Iterator[str]:
    for size in sizes:
        if (limits := program.range_constraints.get(size.expr)) is not None:
            low, high = float(limits.lower), float(limits.upper)
            if low > _LEAST_TRACED:
                yield f"{size.name} >= {limits.lower}"
            if high < math.inf:
                yield f"{size.name} <= {limits.upper}"


def _relations(sizes: Sequence[Size]) -> Iterator[str]:
    """For lengths such as `2*d` and `d + 1`. If no length is `d` itself, the first gives it."""
    from torch.utils._sympy.printers import PythonPrinter

    dynamic = [(size.name, size.expr) for size in sizes if size.expr is not None]
    roots = {str(expr): name for name, expr in reversed(dynamic) if expr.is_Symbol}
    for name, expr in dynamic:
        if roots.get(str(expr)) == name:
            continue
        offset, rest = expr.as_coeff_Add()
        factor, root = rest.as_coeff_Mul()
        if root.is_Symbol and str(root) not in roots:
            sign = "+" if offset < 0 else "-"
            shifted = f"({name} {sign} {abs(offset)})" if offset else name
            roots[str(root)] = shifted if factor == 1 else f"{shifted} // {factor}"
            if factor != 1:
                yield f"{shifted} % {factor} == 0"
        else:
            yield f"{name} == {_translated(PythonPrinter().doprint(expr), roots)}"


def _input_paths(program: "ExportedProgram", code: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each way in which a guard may spell an input, such as `L['batch']['ids']`, and its name."""
    from torch.utils import _pytree as pytree

    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind.name == "USER_INPUT"]
    args, kwargs = pytree.tree_unflatten(names, program.call_spec.in_spec)
    signature = program.module_call_graph[0].signature
    parameters = (signature and signature.forward_arg_names) or ()
    starts = [(f"L[{name!r}]", arg) for name, arg in zip(parameters, args, strict=False)]
    for parameter, arg in zip(parameters, args, strict=False):
        if starred := re.fullmatch(r"(.+)_(\d+)", parameter):  # `*args` is listed as args_0, ...
            starts.append((f"L[{starred[1]!r}][{starred[2]}]", arg))
    starts += [(f"L[{key!r}]", arg) for key, arg in kwargs.items()]
    # The name of `**kwargs` is recorded nowhere but in the guards.
    others = {name for text in code for name in re.findall(r"L\['(\w+)'\]", text)}
    starts += [(f"L[{name!r}]", kwargs) for name in sorted(others - {*parameters, *kwargs})]
    starts.append(("L['flat_args']", names))
    for start, tree in starts:
        for path, name in pytree.tree_leaves_with_path(tree):
            yield ast.unparse(ast.parse(start + pytree.keystr(path))), name


def _translated(code: str, known: Mapping[str, str]) -> str:
    """Export's source in the part of Python that `graph.at` reads. It is parsed, and never run."""
    return ast.unparse(_Translator(code, known).visit(_parsed(code)))


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Translator(ast.NodeTransformer):
    def __init__(self, code: str, known: Mapping[str, str]) -> None:
        self.code, self.known = code, known

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Name() | ast.Subscript() | ast.Attribute() if ast.unparse(node) in self.known:
                return _parsed(self.known[ast.unparse(node)])
            case ast.Call(function, operands, []) if self._can_call(function, len(operands)):
                parts = [ast.unparse(self.visit(operand)) for operand in operands]
                return _parsed(_CALLS[ast.unparse(function)].format(*parts, all=", ".join(parts)))
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))) if (
                0 < power <= _MOST_MULTIPLIED
            ):
                return _parsed("*".join([f"({ast.unparse(self.visit(base))})"] * power))
            case _ if isinstance(node, _PLAIN):
                return self.generic_visit(node)
        raise UnsupportedError(
            f"the program holds only where {self.code}, and opkit cannot check that.\n"
            "Export it with static shapes."
        )

    @staticmethod
    def _can_call(function: ast.expr, count: int) -> bool:
        form = _CALLS.get(ast.unparse(function), "")
        return "{all}" in form or (count > 0 and count == len(set(re.findall(r"{\d}", form))))
