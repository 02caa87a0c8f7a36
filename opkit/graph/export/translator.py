"""Translating a node by tracing it: its function runs on meta tensors, under a dispatch mode.

A call that has a translation in `aten/` adds ONNX nodes. A composite is traced on through its body,
so it needs none. Unlike the compiler's tracer, this one has no sizes to go by and makes no guards:
its result holds for every size that inference allows.
"""

from collections.abc import Callable
from typing import Any

import opkit.graph.export.aten  # noqa: F401  (it fills the tables)
from opkit.core.devices import META
from opkit.core.dims import SymDim, simplified
from opkit.core.dtypes import FLOATS, bool_, widened
from opkit.core.errors import ArgumentError, UnsupportedError
from opkit.core.keys import KeySet
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.local import exclude_keys
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.dispatch.table import ALIAS_KEYS
from opkit.graph.compiler.fuse import Fused
from opkit.graph.dialects.aten import has_known_kernels
from opkit.graph.export.table import FORMULAS, TRANSLATIONS, Translation
from opkit.graph.export.terms import Term, Traced, stored, term, traced
from opkit.graph.ir.interpreter import evaluate
from opkit.graph.ir.nodes import Node, Value, substituted
from opkit.graph.ir.shapes import NUMBER
from opkit.kernels.numbers import converted, number_array
from opkit.kernels.patterns.composite import Composite
from opkit.kernels.patterns.definition import definition_of
from opkit.kernels.patterns.pointwise import Pointwise
from opkit.kernels.typed import aten
from opkit.transforms.modes import DispatchMode

_ON_META = KeySet.of("Meta")
_FILLS = ("aten::full", "aten::full_like", "aten::new_full", "aten::scalar_tensor")


class Translator(DispatchMode):
    """`bases` has the first tensor of each storage, which `as_strided` reads."""

    def __init__(self) -> None:
        self.bases: dict[Storage, Tensor] = {}

    def trace(self, node: Node, tensor_of: Callable[[Value], Tensor]) -> list[Tensor]:
        # Without the Autograd keys, a catch-all kernel comes here before its body runs.
        with exclude_keys("Autograd"), self:
            if isinstance(node.op, Fused):
                inputs = list(map(tensor_of, node.inputs))
                return node.op.interpret(inputs, lambda op, args, kw: tensors_in(op(*args, **kw)))
            if any(map(_is_open_number, node.inputs)):
                return [_with_tensors_for_numbers(node, tensor_of)]
            return evaluate(node, tensor_of, META.name)

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.schema.is_mutable:
            raise UnsupportedError(f"it calls {op.name}, but ONNX's values never change.")
        args, kwargs = substituted((args, kwargs), Tensor, _on_meta)
        if "device" in kwargs:
            kwargs["device"] = META.name
        name, definition = op.schema.name, definition_of(op)
        is_known = has_known_kernels(op)
        if is_known and isinstance(definition, Pointwise) and name in FORMULAS:
            result = op(*args, **kwargs)
            found: Any = _by_formula(FORMULAS[name], definition, [*args, *kwargs.values()])
        elif is_known and (translation := TRANSLATIONS.get(op.name) or _by_base_name(op)):
            result = op(*args, **kwargs)
            names = (each.name for each in op.schema.arguments)
            given = dict(zip(names, args, strict=False)) | kwargs
            with self:
                found = self._translated(translation, given, result)
        elif isinstance(definition, Composite | None) and op.table()["CPU"].source in ALIAS_KEYS:
            with self:
                return op.redispatch(_ON_META, [*args, *kwargs.values()])
        elif is_known or not name.startswith("aten::"):
            raise UnsupportedError(f"opkit has no translation of {op.name} into ONNX.")
        else:
            raise UnsupportedError(f"{op.name} has a kernel of yours, which ONNX cannot hold.")
        parts = iter(found if isinstance(found, list | tuple) else [found])
        return substituted(result, Tensor, lambda like: self._bound(next(parts), like))

    def _translated(self, translation: Translation, given: dict[str, Any], result: Any) -> Any:
        if translation.widens:
            given = substituted(given, Tensor, lambda x: x.to(widened(x.dtype)))
        x = given.get("self", given.get("input"))
        extras = {"x": x, "result": result, "arguments": given, "bases": self.bases}
        given = given | extras
        return translation.function(**{k: given[k] for k in translation.keywords & given.keys()})

    def _bound(self, found: Term | Tensor, like: Tensor) -> Traced:
        if isinstance(found, Traced) and found.term is None:
            return found
        tensor = traced(term(found), like)
        self.bases.setdefault(like.storage, tensor)
        return tensor


def _by_base_name(op: Operator) -> Translation | None:
    """One translation serves all overloads of its name, but for those that are composites."""
    is_composite = isinstance(definition_of(op), Composite | None)
    return None if is_composite else TRANSLATIONS.get(op.schema.name)


def _on_meta(tensor: Tensor) -> Tensor:
    return stored(tensor) if tensor.is_cpu else tensor


def _by_formula(formula: Callable[..., Term], definition: Pointwise, stack: list[Any]) -> Term:
    """The operator's own plan says which dtypes each operand passes through."""
    operands = []
    for given, casts in zip(stack, definition.plan(stack).casts, strict=True):
        if casts and isinstance(given, int | float):
            given = term(converted(number_array(given), casts).item(), casts[-1])
        for dtype in casts:
            given = term(given, dtype)
        operands.append(given)
    return formula(*operands)


def _is_open_number(value: Value) -> bool:
    """Whether it is a number that neither is known nor is a length."""
    if value.domain != NUMBER or value.shape is None:
        return False
    (element,) = value.shape.contents or (None,)
    is_length = isinstance(element, SymDim) and value.shape.dtype not in (bool_, *FLOATS)
    return not (is_length or isinstance(element, int | float))


def _with_tensors_for_numbers(node: Node, tensor_of: Callable[[Value], Tensor]) -> Tensor:
    """Call the overload that takes a 0-dim tensor where this one takes a number."""

    def argument(value: Value) -> object:
        if value.domain != NUMBER or _is_open_number(value):
            return tensor_of(value)
        assert value.shape is not None and value.shape.contents is not None
        return simplified(value.shape.contents[0])

    like = node.outputs[0].shape
    number = next(filter(_is_open_number, node.inputs))
    if isinstance(node.op, Operator) and len(node.outputs) == 1 and like and like.dims is not None:
        if node.op.schema.name in _FILLS:
            return aten.expand(tensor_of(number).to(like.dtype), like.dims)
        args, kwargs = substituted((node.arguments, node.attributes), Value, argument)
        namespace, _, name = node.op.schema.name.partition("::")
        try:
            result: Tensor = getattr(getattr(ops, namespace), name)(*args, **kwargs)
            return result.to(like.dtype)
        except ArgumentError:
            pass
    raise UnsupportedError(f"in ONNX it needs {number.name!r} as a fixed number.")
