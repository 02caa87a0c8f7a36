"""Names for the inputs' lengths, and guards: what export assumed about them.

Export keeps that in three places: the symbolic lengths, `range_constraints`, and Python source for
every other branch that the model took on a size.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from opkit.core.dims import Dim, symbol
from opkit.core.errors import UnsupportedError
from opkit.graph.inference.sizes import names_in
from opkit.graph.ir.graph import Guard, Source, identifier, unused_name

# Export traces every dynamic length as 2 or more, and gives that as the range of `Dim.AUTO`.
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


class _Size(NamedTuple):
    """An input's length, or with no axis an int input."""

    input: str
    axis: int | None
    dim: Dim  # as the graph has it
    expr: sympy.Expr | None  # as export has it; None for a fixed length


class InputSizes:
    """Is told each length of the inputs, and each dynamic int, in order."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._sizes: list[_Size] = []
        self._sources: dict[str, Source] = {}
        self._names: dict[sympy.Expr, str] = {}  # so lengths that export holds equal share a name
        self._users_names = _users_names(program)

    def add_length(self, input: str, axis: int, length: int | torch.SymInt) -> Dim:
        """The length in terms of the user's `Dim`. With none, it is named after input and axis."""
        expr = sympy.Integer(length) if isinstance(length, int) else length.node.expr
        if expr.is_Integer:
            self._sizes.append(_Size(input, axis, int(expr), None))
            return int(expr)
        factor, root, offset = _linear(expr)
        if root not in self._users_names or factor < 1:
            factor, root, offset = 1, expr, 0
        name = self._name(root, f"{input}_{axis}", Source(input, axis, factor, offset))
        self._sizes.append(_Size(input, axis, factor * symbol(name) + offset, expr))
        return self._sizes[-1].dim

    def add_number(self, input: str, number: torch.SymInt) -> None:
        name = self._unused(input)
        self._sources[name] = Source(input, None)
        self._sizes.append(_Size(input, None, symbol(name), number.node.expr))

    def _name(self, expr: sympy.Expr, otherwise: str, source: Source) -> str:
        if expr not in self._names:
            given = self._users_names.get(expr)
            self._names[expr] = (
                unused_name(identifier(given), self._sources) if given else self._unused(otherwise)
            )
            self._sources[self._names[expr]] = source
        return self._names[expr]

    def _unused(self, wanted: str) -> str:
        return unused_name(identifier(wanted), {*self._sources, *self._users_names.values()})

    def guards(self) -> tuple[Guard, ...]:
        # A graph's values have no strides, so neither has what it computes from them.
        code = [text for text in self._program._guards_code if not _STRIDES.search(text)]
        by_source = {
            path if size.axis is None else f"{path}.size()[{size.axis}]": str(size.dim)
            for path, name in _input_paths(self._program, code)
            for size in self._sizes
            if size.input == name
        }
        found = [*self._ranges(), *self._relations()]
        found += [_translated(text, by_source) for text in code]
        order = {size.input: place for place, size in enumerate(self._sizes)}
        guards = []
        for holds in dict.fromkeys(found):
            if read := {name: self._sources[name] for name in sorted(names_in(holds))}:
                last = max((source.input for source in read.values()), key=order.__getitem__)
                guards.append(Guard(holds, read, last))
        return tuple(guards)

    def _ranges(self) -> Iterator[str]:
        for size in self._sizes:
            if (limits := self._program.range_constraints.get(size.expr)) is not None:
                low, high = float(limits.lower), float(limits.upper)
                is_stated = low == 1 or _linear(size.expr)[1] in self._users_names
                if low > _LEAST_TRACED or (is_stated and low > max(_linear(size.expr)[2], 0)):
                    yield f"{size.dim} >= {limits.lower}"
                if high < math.inf:
                    yield f"{size.dim} <= {limits.upper}"

    def _relations(self) -> Iterator[str]:
        """For a length such as `2*d` that has a name of its own. If none is `d`, it gives `d`."""
        named = [(name, expr) for expr, name in self._names.items()]
        named += [(str(size.dim), size.expr) for size in self._sizes if size.axis is None]
        roots = {str(expr): name for name, expr in reversed(named) if expr.is_Symbol}
        for name, expr in named:
            if roots.get(str(expr)) == name:
                continue
            factor, root, offset = _linear(expr)
            if root.is_Symbol and str(root) not in roots:
                sign = "+" if offset < 0 else "-"
                shifted = f"({name} {sign} {abs(offset)})" if offset else name
                roots[str(root)] = shifted if factor == 1 else f"{shifted} // {factor}"
                if factor != 1:
                    yield f"{shifted} % {factor} == 0"
            else:
                yield f"{name} == {_translated(PythonPrinter().doprint(expr), roots)}"


def _linear(expr: sympy.Expr) -> tuple[int, sympy.Expr, int]:
    """The three parts of `factor*root + offset`."""
    offset, rest = expr.as_coeff_Add()
    factor, root = rest.as_coeff_Mul()
    return int(factor), root, int(offset)


def _users_names(program: ExportedProgram) -> dict[sympy.Expr, str]:
    """The name of the `Dim` behind each of export's symbols. A saved program has lost them."""
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    lengths: Iterator[object] = (
        n for each in examples if isinstance(each, torch.Tensor) for n in each.shape
    )
    shape_env = next((n.node.shape_env for n in lengths if isinstance(n, torch.SymInt)), None)
    if shape_env is None:
        return {}
    names: dict[sympy.Expr, str] = {}
    for source, text in shape_env.source_name_to_debug_name.items():  # such as "n" or "2*n + 1"
        found = re.findall(r"[^\W\d]\w*", text)
        if len(found) == 1 and source in shape_env.source_to_var:
            factor, root, offset = _linear(shape_env.replace(shape_env.source_to_var[source]))
            if root.is_Symbol and str(factor * sympy.Symbol(found[0]) + offset) == text:
                names.setdefault(root, found[0])
    return names


def _input_paths(program: ExportedProgram, code: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each way in which a guard may spell an input, such as `L['batch']['ids']`, and its name."""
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
