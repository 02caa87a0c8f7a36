"""Finding operators by name: `find_op("aten::exp.out")` and `ops.aten.exp.out`."""

from collections.abc import Callable
from typing import Any, TypeVar

from opkit.core.errors import ArgumentError, UnknownOperatorError, did_you_mean
from opkit.dispatch import registry
from opkit.dispatch.binding import Stack
from opkit.dispatch.operator import Operator
from opkit.dispatch.tracing import summary

T = TypeVar("T")

_MOST_OVERLOADS_SHOWN = 4


def find_op(name: str) -> Operator | None:
    """The operator called "namespace::name" or "namespace::name.overload"; None if undefined."""
    if not isinstance(name, str):
        raise ArgumentError(f"an operator's name is a str, found {type(name).__name__}.")
    op = registry.find(name.removesuffix(".default"))
    return op if op is not None and op.declaration is not None else None


def _remembered(owner: object, attribute: str, find: Callable[[], T]) -> T:
    """Keep what was found as a plain attribute, until a definition is removed."""
    with registry.lock:
        found = vars(owner)[attribute] = find()
        registry.on_next_removal.append(lambda: vars(owner).pop(attribute, None))
        return found


class Overloads:
    """All overloads of one name. A call goes to the first whose schema takes the arguments."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        op, stack = resolve(self, args, kwargs)
        return op.dispatch(op.binder, stack)

    def __getattr__(self, overload: str) -> Operator:
        if overload.startswith("__") or overload == "_name":
            raise AttributeError(overload)
        return _remembered(self, overload, lambda: self._overload(overload))

    def _overload(self, overload: str) -> Operator:
        for op in registry.overloads.get(self._name, ()):
            if (op.schema.overload_name or "default") == overload:
                return op
        known = ", ".join(dir(self)) or "none"
        raise UnknownOperatorError(f"{self._name} has no overload {overload!r}; it has {known}.")

    def __dir__(self) -> list[str]:
        return [
            op.schema.overload_name or "default" for op in registry.overloads.get(self._name, ())
        ]

    def __repr__(self) -> str:
        found = registry.overloads.get(self._name, ())
        return "\n".join(str(op.schema) for op in found) or f"<{self._name}, not defined>"


def resolve(
    target: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Operator, Stack]:
    """The overload that a call of `target` goes to, and its stack."""
    if isinstance(target, Operator):
        return target, target.binder.bind(args, kwargs)
    if not isinstance(target, Overloads):
        raise ArgumentError(f"expected an operator like ok.ops.aten.exp, found {summary(target)}.")
    candidates = registry.overloads.get(target._name) or _unknown(target._name)
    if kwargs:  # spares building an error for each overload without `out`
        fitting = [op for op in candidates if kwargs.keys() <= op.binder.places.keys()]
        candidates = tuple(fitting) or candidates
    errors = []
    for op in candidates:
        try:
            return op, op.binder.bind(args, kwargs)
        except ArgumentError as error:
            errors.append(str(error))
    raise _no_overload(target._name, errors)


def _no_overload(name: str, errors: list[str]) -> ArgumentError:
    problems = {error.partition(": ")[2].splitlines()[0] for error in errors}
    if len(problems) == 1:
        return ArgumentError(errors[0])
    lines = [" ".join(error.splitlines()[:-1]) for error in errors[:_MOST_OVERLOADS_SHOWN]]
    return ArgumentError("\n  ".join([f"{name}: no overload takes these arguments.", *lines]))


def _unknown(name: str) -> Any:
    namespace, bare = name.split("::")
    hint = did_you_mean(bare, dir(Namespace(namespace)))
    if registry.find(name) is not None:
        hint = " If you registered only kernels, it still needs Library.define."
    raise UnknownOperatorError(f"there is no operator {name}.{hint}")


class Namespace:
    """The operators of one namespace, as attributes."""

    def __init__(self, name: str) -> None:
        self._prefix = f"{name}::"

    def __getattr__(self, name: str) -> Overloads:
        if name.startswith("__") or name == "_prefix":
            raise AttributeError(name)
        registry.load(self._prefix[:-2])
        return _remembered(self, name, lambda: self._overloads(name))

    def _overloads(self, name: str) -> Overloads:
        if self._prefix + name not in registry.overloads:
            _unknown(self._prefix + name)
        return Overloads(self._prefix + name)

    def __dir__(self) -> list[str]:
        registry.load(self._prefix[:-2])
        names = list(registry.overloads)
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    def __repr__(self) -> str:
        return f"<operators of {self._prefix[:-2]!r}>"


class Ops:
    """Every namespace, as an attribute: `ops.aten.exp(x)`."""

    def __getattr__(self, name: str) -> Namespace:
        if name.startswith("_") and name.endswith("_"):  # what Python and IPython probe for
            raise AttributeError(name)
        setattr(self, name, Namespace(name))
        return vars(self)[name]  # type: ignore[no-any-return]

    def __dir__(self) -> list[str]:
        return registry.namespaces()

    def __repr__(self) -> str:
        return f"<operator namespaces: {', '.join(dir(self))}>"


ops = Ops()
