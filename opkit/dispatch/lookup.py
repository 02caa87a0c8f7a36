"""Finding operators by name: `find_op("aten::exp.out")` and `ops.aten.exp.out`.

Any attribute of these objects could be an operator's name, so they keep nothing of their own
but `__name__` and a private method.
"""

import re
from typing import Any, TypeVar

from opkit.core.errors import ArgumentError, UnknownOperatorError, did_you_mean
from opkit.dispatch import registry
from opkit.dispatch.binding import Stack
from opkit.dispatch.operator import Operator
from opkit.dispatch.tracing import summary

T = TypeVar("T")

_MOST_OVERLOADS_SHOWN = 4
_BITWISE = re.compile("__i?(and|or|xor|[lr]shift)__")


def find_op(name: str) -> Operator | None:
    """The operator called "namespace::name" or "namespace::name.overload"; None if undefined."""
    if not isinstance(name, str):
        raise ArgumentError(f"an operator's name is a str, found {type(name).__name__}.")
    op = registry.find(name.removesuffix(".default"))
    return op if op is not None and op.declaration is not None else None


def _remember(owner: object, attribute: str, found: T) -> T:
    """Keep what was found as a plain attribute, until a definition is removed."""
    setattr(owner, attribute, found)
    registry.on_next_removal.append(lambda: vars(owner).pop(attribute, None))
    return found


class Overloads:
    """All overloads of one name. A call goes to the first whose schema takes the arguments."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for op in registry.overloads.get(self.__name__, ()):  # the usual case, kept short
            binder = op.binder
            if len(args) in binder.counts if not kwargs else binder.could_take(len(args), kwargs):
                try:
                    stack = binder.bind(args, kwargs)
                except ArgumentError:
                    continue
                return op.dispatch(binder, stack)
        op, stack = self._resolve(args, kwargs)
        return op.dispatch(op.binder, stack)

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Operator, Stack]:
        return _choose(self.__name__, args, kwargs)

    def __getattr__(self, overload: str) -> Operator:
        if overload.startswith("__"):
            raise AttributeError(overload)
        registry.load(self.__name__.partition("::")[0])
        with registry.lock:
            known = _by_overload(self.__name__)
            if overload in known:
                return _remember(self, overload, known[overload])
        problem = f"has no overload {overload!r}; it has {', '.join(known) or 'none'}."
        if known and hasattr(Operator, overload):
            problem += f"\nChoose an overload first, as in .{next(iter(known))}.{overload}."
        raise UnknownOperatorError(f"{self.__name__} {problem}")

    def __dir__(self) -> list[str]:
        registry.load(self.__name__.partition("::")[0])
        return list(_by_overload(self.__name__))

    def __reduce__(self) -> tuple[Any, ...]:
        namespace, _, name = self.__name__.partition("::")
        return getattr, (Namespace(namespace), name)

    def __repr__(self) -> str:
        registry.load(self.__name__.partition("::")[0])
        with registry.lock:
            schemas = [str(op.schema) for op in _by_overload(self.__name__).values()]
        return "\n".join(schemas) or f"<{self.__name__}, not defined>"


def _by_overload(name: str) -> dict[str, Operator]:
    return {op.name.partition(".")[2] or "default": op for op in registry.overloads.get(name, ())}


def resolve(
    target: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Operator, Stack]:
    """The overload that a call of `target` goes to, and its stack."""
    if isinstance(target, Operator):
        return target, target.binder.bind(args, kwargs)
    if not isinstance(target, Overloads):
        raise ArgumentError(f"expected an operator like ok.ops.aten.exp, found {summary(target)}.")
    return target._resolve(args, kwargs)


def _choose(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Operator, Stack]:
    candidates = registry.overloads.get(name, ())
    count, errors = len(args), []
    # An error is slow to word, so the overloads that cannot fit are tried only if all else fails.
    for is_likely in (True, False):
        for op in candidates:
            binder = op.binder
            if binder.could_take(count, kwargs) == is_likely:
                try:
                    return op, binder.bind(args, kwargs)
                except ArgumentError as error:
                    errors.append(str(error))
        if errors:
            raise no_overload(name, errors)
    raise _unknown(name)


def no_overload(name: str, errors: list[str]) -> ArgumentError:
    problems = {error.partition(": ")[2].splitlines()[0] for error in errors}
    if len(problems) == 1:
        return ArgumentError(errors[0])
    lines = [" ".join(error.splitlines()[:-1]) for error in errors[:_MOST_OVERLOADS_SHOWN]]
    return ArgumentError("\n  ".join([f"{name}: no overload takes these arguments.", *lines]))


def _unknown(name: str) -> UnknownOperatorError:
    namespace, _, bare = name.partition("::")
    hint = did_you_mean(bare, dir(Namespace(namespace)))
    op = registry.find(name)
    if op is not None and op.kernels:
        hint = "\nIt has kernels, but no schema: it still needs Library.define."
    return UnknownOperatorError(f"there is no operator {name}.{hint}")


class Namespace:
    """The operators of one namespace, as attributes."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Overloads:
        if name == "__name__":  # asked of a copy that is not filled in yet
            raise AttributeError(name)
        full_name = f"{self.__name__}::{name}"
        # What Python probes for need not load anything, but `__and__` is an operator.
        if not name.startswith("__") or _BITWISE.fullmatch(name):
            registry.load(self.__name__)
        with registry.lock:
            if full_name in registry.overloads:
                return _remember(self, name, Overloads(full_name))
        raise AttributeError(name) if name.startswith("__") else _unknown(full_name)

    def __dir__(self) -> list[str]:
        registry.load(self.__name__)
        names = [name.partition("::") for name in list(registry.overloads)]
        return [bare for namespace, _, bare in names if namespace == self.__name__]

    def __repr__(self) -> str:
        return f"<operators of {self.__name__!r}>"


class Ops:
    """Every namespace, as an attribute: `ops.aten.exp(x)`."""

    def __getattr__(self, name: str) -> Namespace:
        if name.startswith("_") and name.endswith("_"):  # what Python and IPython probe for
            raise AttributeError(name)
        namespace = Namespace(name)
        setattr(self, name, namespace)
        return namespace

    def __dir__(self) -> list[str]:
        return registry.namespaces()

    def __repr__(self) -> str:
        return f"<operator namespaces: {', '.join(dir(self))}>"


ops: Ops = Ops()
