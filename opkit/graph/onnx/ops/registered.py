"""ONNX operators that a user has registered. They are looked up at each use, never at import."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opkit.core.creation import empty
from opkit.core.errors import ArgumentError, InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.annotations import signature_of
from opkit.dispatch.library import Library, Registration, attach
from opkit.dispatch.lookup import ops
from opkit.graph.ir.nodes import Constant, Node, substituted


@dataclass(frozen=True, eq=False)
class Registered:
    """A user's function. Unlike opkit's own, it has no ONNX schema to check the node first."""

    name: str
    since: int
    function: Callable[..., Any]
    signature: inspect.Signature | None

    def call(self, node: Node, inputs: Any, attributes: dict[str, Any], device: str) -> list[Any]:
        """One tensor for each of the node's outputs."""
        subject, count = f"the function registered for {self.name}", len(node.outputs)
        options = substituted(
            attributes, Constant, lambda each: ops.aten._to_copy(each.tensor, device=device)
        )
        if self.signature is not None:
            extras = {"outputs": count, "device": device}
            options |= {k: v for k, v in extras.items() if k in self.signature.parameters}
            try:
                self.signature.bind(*inputs, **options)
            except TypeError as error:
                raise UnsupportedError(f"{subject} cannot take this node: {error}.") from None
        found = self.function(*inputs, **options)
        results = (list(found) if isinstance(found, list | tuple) else [found])[:count]
        if len(results) < count:
            raise UnsupportedError(f"{subject} gives {len(results)} of its {count} outputs.")
        for place, result in enumerate(results):
            if result is None and place in getattr(node.op, "omitted", ()):
                results[place] = empty((0,), device=device)
            elif not isinstance(result, Tensor):
                raise ArgumentError(
                    f"{subject} must return tensors, found {type(result).__name__}."
                )
        return results


_registered: dict[str, list[Registered]] = {}  # oldest first


def register_onnx(
    library: Library, name: str, function: Callable[..., Any], *, since: int = 1
) -> Registration:
    """Give the ONNX operator `name`, such as "acme.Refine", a meaning while `library` is open.

    `function` is written over operators, so it infers on meta tensors and runs on real ones. It
    gets the node's inputs in order, None where one is left out, and its attributes by keyword. It
    serves the versions of the operator's domain from `since` on.
    """
    if not (isinstance(library, Library) and isinstance(name, str) and callable(function)):
        found = ", ".join(type(each).__name__ for each in (library, name, function))
        raise ArgumentError(f"register_onnx takes a Library, a name and a function, found {found}.")
    if not name.rpartition(".")[2] or "::" in name:
        raise InvalidValueError(
            f"an ONNX operator's name is like 'Relu' or, with its domain, 'acme.Refine': {name!r}."
        )
    if type(since) is not int or since < 1:
        raise InvalidValueError(f"'since' is an opset version, 1 or more; found {since!r}.")
    domain, _, bare = name.rpartition(".")
    name = bare if domain in ("", "ai.onnx") else name
    entry = Registered(name, since, function, signature_of(function))

    def add() -> Callable[[], None]:
        _registered.setdefault(name, []).append(entry)
        return lambda: _registered[name].remove(entry)

    return attach(library, f"the ONNX operator {name}", add)


def registered(name: str, opset: int) -> Registered | None:
    """Of those that the opset allows, the one for the latest version, and then the newest."""
    opset = max(opset, 1)  # 0 where the model does not list the domain
    allowed = [each for each in _registered.get(name, [])[::-1] if each.since <= opset]
    return max(allowed, key=lambda each: each.since, default=None)
