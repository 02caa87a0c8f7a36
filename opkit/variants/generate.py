"""Write the names and types of all variants from the registry: `python -m opkit.variants.generate`.

As in PyTorch, the results are checked in. So editors and type checkers see every function and
method, and `import opkit` can make them without loading an operator.
"""

import ast
import inspect
import keyword
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from opkit.dispatch import registry
from opkit.dispatch.lookup import ops
from opkit.dispatch.schema import Argument, Type
from opkit.kernels.aten import FUNCTION_ONLY
from opkit.variants import constants, functional, methods, nn_forms
from opkit.variants.function import Signature

PACKAGE = Path(__file__).parents[1]

_NOTICE = "`python -m opkit.variants.generate` writes this file."
_NAMES = '''\
"""Every aten operator as a function, and the names of those that are methods too.

{notice} aten.pyi has the signatures.
"""

from opkit.variants.function import Function

# ruff: noqa: F822, RUF022
# fmt: off
__all__ = [
{functions}
]
METHODS = [
{methods}
]
# fmt: on

globals().update({{name: Function(name) for name in __all__}})
'''
# Builtins get other names, since `int` and `float` are a tensor's methods too.
_STUB = '''\
"""{about}

{notice}
"""

# ruff: noqa
# fmt: off
# mypy: disable-error-code="overload-overlap, overload-cannot-match, override, misc"

import builtins
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias, overload

from opkit.core.dims import Dim
from opkit.core.dtypes import DType
from opkit.core.tensor import Tensor
from opkit.transforms.autograd.nodes import Node
from opkit.variants.function import MinAndMax, ValuesAndIndices

_bool: TypeAlias = builtins.bool
_int: TypeAlias = builtins.int
_float: TypeAlias = builtins.float
_Scalar: TypeAlias = _float | Dim
_DType: TypeAlias = DType | str | builtins.type

{body}
'''
_TYPES = {
    "Tensor": "Tensor",
    "int": "_int",
    "SymInt": "Dim",
    "float": "_float",
    "bool": "_bool",
    "Scalar": "_Scalar",
    "ScalarType": "_DType",
    **dict.fromkeys(("str", "Device", "Layout", "MemoryFormat"), "str"),
}


def annotation(type_: Type) -> str:
    if type_.kind == "Optional":
        return f"{annotation(type_.items[0])} | None"
    if type_.kind == "List":
        item = annotation(type_.items[0])
        return f"{item} | Sequence[{item}]" if type_.length else f"Sequence[{item}]"
    return _TYPES.get(type_.kind, "object")


def parameter(signature: Signature, argument: Argument) -> str:
    name = "input" if argument.name == "self" else argument.name
    name += "_" * keyword.iskeyword(name)
    shown = annotation(argument.type)
    if signature.binder.takes_number(argument.name):
        shown += " | _Scalar"
    elif argument.name == "reduction" and shown == "_int":
        shown += " | str"
    return f"{name}: {shown}" + " = ..." * (argument.default_text is not None)


def returned(signature: Signature) -> str:
    if signature.return_type:
        return signature.return_type.__name__
    if signature.returns_list:
        return "tuple[Tensor, ...]"
    results = [annotation(result.type) for result in signature.op.schema.returns]
    return f"tuple[{', '.join(results)}]" if len(results) > 1 else (results or ["None"])[0]


def forms(signature: Signature, has_out: bool, is_method: bool) -> Iterator[str]:
    """The overload's parameters and result; twice, if its ints may be given apart."""
    arguments = signature.op.schema.arguments
    positional = [parameter(signature, argument) for argument in signature.positional]
    keywords = [parameter(signature, argument) for argument in arguments if argument.kwarg_only]
    keywords += ["requires_grad: _bool = ..."] * signature.is_factory
    keywords += ["out: Tensor | Sequence[Tensor] | None = ..."] * (has_out and not is_method)
    if is_method:
        positional[0] = "self"
    shapes = [[*positional, *["*"] * bool(keywords), *keywords]]
    if signature.varargs is not None:
        listed = signature.positional[-1]
        shapes.append([*positional[:-1], f"*{listed.name}: {annotation(listed.type.leaf)}"])
        shapes[-1] += keywords
    return (f"({', '.join(shape)}) -> {returned(signature)}" for shape in shapes)


def signatures_of(name: str) -> list[Signature]:
    return [Signature(op) for op in registry.overloads[f"aten::{name}"]]


def takes_self(signature: Signature) -> bool:
    first = signature.positional[:1]
    return bool(first) and first[0].name == "self" and first[0].type.kind == "Tensor"


def nn_form(name: str) -> Iterator[str]:
    """The parameters and result of its form in `torch.nn.functional`, if that differs."""
    if name in nn_forms.ACTIVATIONS:
        options = "".join(f"{each}: _float = ..., " for each in nn_forms.ACTIVATIONS[name])
        yield f"(input: Tensor, {options}inplace: _bool = ...) -> Tensor"
    elif name in nn_forms.WRITTEN:
        function = _Renamer().visit(_parsed(nn_forms.WRITTEN[name]))
        yield f"({ast.unparse(function.args)}) -> {ast.unparse(function.returns)}"


def _parsed(function: Callable[..., object]) -> ast.stmt:
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def declarations(name: str, is_method: bool) -> Iterator[str]:
    signatures = signatures_of(name)
    plain = [s for s in signatures if not s.outs and (takes_self(s) or not is_method)]
    has_out = any(signature.outs for signature in signatures)
    found = dict.fromkeys(form for s in plain for form in forms(s, has_out, is_method))
    found |= dict.fromkeys(() if is_method else nn_form(name))
    for form in found:
        yield from ["@overload"] * (len(found) > 1)
        yield f"def {name}{form}: ..."


def function_names() -> list[str]:
    """Every operator, unless `opkit` has something else under its name."""
    taken = {"trace", *constants.__all__, *functional.__all__}  # `ok.trace` records calls
    return sorted(name for name in dir(ops.aten) if name not in taken and name[:2] != "__")


def method_names() -> list[str]:
    """The public operators whose first argument is `Tensor self`, unless their file says no."""
    return [
        name
        for name in sorted(dir(ops.aten))
        if not name.startswith("_") and name not in FUNCTION_ONLY and name not in methods.WRITTEN
        if any(map(takes_self, signatures_of(name)))
    ]


class _Renamer(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Name:
        return ast.Name(f"_{node.id}") if node.id in ("bool", "int", "float") else node


def written_declarations() -> Iterator[str]:
    """The methods of methods.py, each with the annotations that it has there."""
    for name, member in methods.WRITTEN.items():
        is_property = isinstance(member, property)
        function = _parsed(getattr(member, "fget", member))  # type: ignore[arg-type]
        assert isinstance(function, ast.FunctionDef) and function.returns is not None
        (function.args.posonlyargs or function.args.args)[0] = ast.arg("self")
        parameters = ast.unparse(_Renamer().visit(function.args))
        result = ast.unparse(_Renamer().visit(function.returns))
        yield from ["@property"] * is_property
        yield f"def {name}({parameters}) -> {result}: ..."
        if isinstance(member, property) and member.fset:
            yield from (f"@{name}.setter", f"def {name}(self, value: {result}) -> None: ...")


def _quoted(names: Iterable[str]) -> str:
    text = " ".join(f'"{name}",' for name in names)
    return textwrap.fill(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 4)


def files() -> dict[Path, str]:
    functions, of_methods = function_names(), method_names()
    function_lines = [f"__all__ = [\n{_quoted(functions)}\n]", "METHODS: list[str]", ""]
    function_lines += [line for name in functions for line in declarations(name, False)]
    method_lines = [*written_declarations()]
    method_lines += [line for name in of_methods for line in declarations(name, True)]
    return {
        PACKAGE / "variants" / "aten.py": _NAMES.format(
            notice=_NOTICE, functions=_quoted(functions), methods=_quoted(of_methods)
        ),
        PACKAGE / "variants" / "aten.pyi": _STUB.format(
            about="The aten operators as functions.", notice=_NOTICE, body="\n".join(function_lines)
        ),
        PACKAGE / "core" / "tensor_base.pyi": _STUB.format(
            about="The methods that `opkit.variants` gives to a tensor.",
            notice=_NOTICE,
            body="\n    ".join(["class TensorBase:", *method_lines]),
        ),
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8", newline="\n")
