"""From a `torch.export` program to a graph. The operators have the same names and schemas."""

import ast
import math
import operator
import re
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opkit.core.creation import from_dlpack
from opkit.core.errors import ArgumentError, OpkitError, UnsupportedError
from opkit.dispatch.lookup import find_op
from opkit.dispatch.operator import Operator
from opkit.graph.dialects.aten import NUMBER_OPS, add_check
from opkit.graph.inference.sizes import names_in
from opkit.graph.ir.graph import Fixed, Graph, Guard, Signature, identifier, unused_name
from opkit.graph.ir.nodes import ASSERT, ASSERT_EQUAL, ASSERT_SHAPE, ATEN, Value, as_value

if TYPE_CHECKING:
    import sympy
    from torch import SymInt, fx
    from torch.export import ExportedProgram

_NUMBER_NAMES = {"_local_scalar_dense": "sym_item", "item": "sym_item"}
_RANGE_CHECKS = ("sym_constrain_range", "sym_constrain_range_for_size")
_CHECKS = ("_assert_scalar", "_assert_async", "_assert_tensor_metadata", *_RANGE_CHECKS)


def from_torch(program: Any) -> Graph:
    """The graph of a `torch.export.export` result. Operators that opkit lacks are decomposed.

    Weights are copied. A dynamic length is named after the first input and axis that has it.
    """
    if not hasattr(program, "graph_signature"):
        raise ArgumentError(
            f"expected a torch.export.ExportedProgram, found {type(program).__name__}.\n"
            "Make one with torch.export.export(model, example_inputs)."
        )
    return _Importer(program).graph


def _decomposed(program: "ExportedProgram") -> "ExportedProgram":
    """First into PyTorch's core operators, which also removes mutation, then further if need be."""
    from torch import _decomp, export

    usual: Any = export.default_decompositions()
    table = {op: rule for op, rule in usual.items() if not _can_keep(op)}
    tried = set(table)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of its own deprecations
        program = program.run_decompositions(table)
        while missing := _first_missing_op(program, _decomp.decomposition_table.keys() - tried):
            tried.add(missing)
            wider = table | {missing: _decomp.decomposition_table[missing]}
            further = program.run_decompositions(wider)
            # Some end in `prims`, which are no nearer to running and are harder to recognise.
            if not any(_namespace(node.target) == "prims" for node in further.graph.nodes):
                program, table = further, wider
    return program


def _first_missing_op(program: "ExportedProgram", among: Container[Any]) -> Any:
    targets = (node.target for node in program.graph.nodes if node.target in among)
    return next((op for op in targets if not (_opkit_op(op) or _number_op(op))), None)


def _can_keep(op: Any) -> bool:
    """Only opkit's own computations: PyTorch cannot keep an operator that may return a view."""
    ours = _opkit_op(op)
    return bool(ours and not ours.schema.is_mutable and ours.table()["CPU"].source == "CPU")


def _opkit_op(target: Any) -> Operator | None:
    return find_op(target.name()) if hasattr(target, "_schema") else None


def _number_op(target: Any) -> str | None:
    name = getattr(target, "__name__", "").partition(".")[0]
    if hasattr(target, "_schema") and not name.startswith("sym_"):
        return _NUMBER_NAMES.get(name)
    name = f"sym_{name.strip('_').removeprefix('sym_')}"
    return name if name in NUMBER_OPS else None


class _Importer:
    def __init__(self, exported: "ExportedProgram") -> None:
        self.program = program = _decomposed(exported)
        self.graph = Graph()
        self.values: dict[
            fx.Node, Any
        ] = {}  # for each of PyTorch's nodes, a value or a tuple of them
        self.symbols: dict[str, str] = {}
        self.sizes: list[_Size] = []
        self.fixed: dict[str, Fixed] = {}
        specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        needed = _needed(program.graph)
        for node in program.graph.nodes:
            try:
                if node.op == "placeholder":
                    self.values[node] = self._input(node, specs.get(node.name))
                elif node.op == "output":
                    self._outputs(node.args[0])
                elif _check_name(node):
                    self._check(node)
                elif node in needed:
                    self.values[node] = self._call(node)
            except OpkitError as error:
                raise error.within(f"node {node.name!r}") from None
        self._check_repeated_examples(exported.example_inputs)
        guards = _guards_of([exported, program], self.sizes)
        self.graph._signature = Signature(guards, fixed=self.fixed)

    def _input(self, node: "fx.Node", spec: Any) -> Any:
        example: Any = node.meta.get("val")
        if spec is not None and spec.kind.name != "USER_INPUT":
            stored: Any = {**self.program.state_dict, **self.program.constants}.get(spec.target)
            if not hasattr(stored, "detach"):
                raise UnsupportedError(f"opkit cannot hold a {spec.kind.name.lower()} input.")
            return as_value(self.graph.constant(from_dlpack(stored.detach().cpu()), node.name))
        if type(example).__name__ == "SymInt":
            self.sizes.append(_Size(self._new_name(node.name), node.name, None, example.node.expr))
            given = self.graph.pull(node.name, "int64", ())
            return as_value(self.graph.add(ATEN, "sym_item", [given]))
        if not hasattr(example, "shape"):  # a Python value, which export has fixed
            self.fixed[node.name] = Fixed(f"export has fixed it at {example!r}.", example)
            return example
        dims = [self._dim(dim, node.name, axis) for axis, dim in enumerate(example.shape)]
        return as_value(self.graph.pull(node.name, str(example.dtype), dims))

    def _dim(self, dim: "int | SymInt", pull: str, axis: int) -> int | str:
        """Lengths that export holds equal share a name."""
        expr = dim if isinstance(dim, int) else dim.node.expr
        if str(expr).isdecimal():
            self.sizes.append(_Size(str(expr), pull, axis, None))
            return int(expr)
        name = self.symbols.get(str(expr)) or self._new_name(f"{pull}_{axis}")
        self.symbols[str(expr)] = name
        self.sizes.append(_Size(name, pull, axis, expr))
        return name

    def _new_name(self, wanted: str) -> str:
        return unused_name(identifier(wanted), {size.name for size in self.sizes})

    def _call(self, node: "fx.Node") -> Any:
        args, kwargs = self._argument(node.args), self._argument(node.kwargs)
        if node.target is operator.getitem:
            return args[0][args[1]]
        op = _number_op(node.target) or _opkit_op(node.target) or _name(node.target)
        results: Any = node.meta.get("val")
        is_many = isinstance(results, list | tuple)
        outputs = [f"{node.name}.{n}" for n in range(len(results))] if is_many else [node.name]
        added = self.graph.add(ATEN, op, args, attributes=kwargs, outputs=outputs, name=node.name)
        return added.outputs if is_many else as_value(added)

    def _check(self, node: "fx.Node") -> None:
        (subject, *rest), kwargs = self._argument(node.args), self._argument(node.kwargs)
        if not isinstance(subject, Value):  # a plain number, which export has checked
            return
        if _check_name(node) == "_assert_tensor_metadata":
            shape = rest[0] if rest else kwargs["size"]
            message = f"the program asserts that {subject.name!r} has shape {shape}."
            add_check(self.graph, ASSERT_SHAPE, [subject], message, shape=shape)
        elif _check_name(node) in _RANGE_CHECKS:
            least = 0 if _check_name(node) == "sym_constrain_range_for_size" else None
            for op, word, limit in (
                ("ge", "least", kwargs.get("min", least)),
                ("le", "most", kwargs.get("max")),
            ):
                if limit is not None:
                    holds = as_value(self.graph.add(ATEN, f"sym_{op}", [subject, limit]))
                    message = f"the program asserts that {subject.name!r} is at {word} {limit}."
                    add_check(self.graph, ASSERT, [holds], message)
        else:
            said = f", or the program fails with {rest[0]!r}" if rest else ""
            add_check(self.graph, ASSERT, [subject], f"{subject.name!r} must be true{said}.")

    def _check_repeated_examples(self, examples: object) -> None:
        """Given one tensor as the example for two inputs, export reads one of them for both."""
        from torch.utils import _pytree as pytree

        specs = self.program.graph_signature.input_specs
        inputs = [spec.arg.name for spec in specs if spec.kind.name == "USER_INPUT"]
        pulls = {pull.name for pull in self.graph.pulls}
        used = {value.name for node in self.graph.nodes for value in node.inputs}
        alike: dict[int, list[str]] = {}
        for name, example in zip(inputs, pytree.tree_leaves(examples), strict=False):
            if name in pulls and hasattr(example, "shape"):
                alike.setdefault(id(example), []).append(name)
        for group in alike.values():
            read = next((name for name in group if name in used), None)
            for name in (name for name in group if read and name not in used):
                message = f"{name!r} must equal {read!r}, as export had one example for both."
                add_check(
                    self.graph, ASSERT_EQUAL, [self.graph[name], self.graph[str(read)]], message
                )

    def _argument(self, value: Any) -> Any:
        import torch

        if isinstance(value, torch.fx.Node):
            return self.values[value]
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, dict):
            return {name: self._argument(item) for name, item in value.items()}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value).removeprefix("torch.").removesuffix("_format")
        return "cpu" if isinstance(value, torch.device) else value

    def _outputs(self, results: Any) -> None:
        for spec, result in zip(self.program.graph_signature.output_specs, results, strict=True):
            if spec.kind.name != "USER_OUTPUT":
                raise UnsupportedError(
                    f"the program changes {spec.target!r}, but a graph's values never change.\n"
                    "Call model.eval() before exporting. Pass any other state as an input, and "
                    "return its new value."
                )
            if result is not None:
                value = (
                    self.values[result] if hasattr(result, "op") else self.graph.constant(result)
                )
                self.graph.push(as_value(value).name, value)


def _check_name(node: "fx.Node") -> str | None:
    """Its operator, if it is a check. Dtypes cannot change, so most checks of metadata are none."""
    name = _name(node.target).removeprefix("aten::").partition(".")[0]
    if node.op != "call_function" or name not in _CHECKS:
        return None
    size = node.args[1] if node.args[1:] else node.kwargs.get("size")
    return None if name == "_assert_tensor_metadata" and size is None else name


def _needed(graph: "fx.Graph") -> set["fx.Node"]:
    """The nodes that feed an output, or a check of what export assumed."""
    needed = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or node in needed or _check_name(node):
            needed.update(node.all_input_nodes)
    return needed


def _namespace(target: object) -> str | None:
    return getattr(target, "namespace", None)


def _name(target: Any) -> str:
    return str(target.name() if callable(getattr(target, "name", None)) else target)


# Guards. Export keeps what it assumed about the inputs in three places: their symbolic lengths,
# `range_constraints`, and Python source for every other branch that the model took on a size.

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


class _Size(NamedTuple):
    """An input's length, or with no axis an int input: our name for it, and export's expression."""

    name: str
    input: str
    axis: int | None
    expr: "sympy.Expr | None"  # None for a fixed length, whose name is its number


def _guards_of(programs: Sequence["ExportedProgram"], sizes: Sequence[_Size]) -> tuple[Guard, ...]:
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


def _ranges(program: "ExportedProgram", sizes: Sequence[_Size]) -> Iterator[str]:
    for size in sizes:
        if (limits := program.range_constraints.get(size.expr)) is not None:
            low, high = float(limits.lower), float(limits.upper)
            if low > _LEAST_TRACED:
                yield f"{size.name} >= {limits.lower}"
            if high < math.inf:
                yield f"{size.name} <= {limits.upper}"


def _relations(sizes: Sequence[_Size]) -> Iterator[str]:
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
