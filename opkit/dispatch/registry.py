"""All operators and fallbacks. Every change takes the lock and returns the way to undo it."""

from collections.abc import Callable
from typing import TypeAlias
from weakref import WeakValueDictionary

from opkit.core.errors import ErrorCode, RegistrationError
from opkit.core.locks import awaited_lock
from opkit.dispatch.annotations import check_kernel
from opkit.dispatch.operator import Declaration, Operator
from opkit.dispatch.table import Kernel

Undo: TypeAlias = Callable[[], None]

# Whoever holds it must not import, or run code that may: a thread that is importing aten holds
# Python's import lock and waits for this one.
lock = awaited_lock()

# Weak, so a name goes with its last registration; but a handle that a notebook still holds
# comes back to life when the cell that defines it runs again.
_operators: WeakValueDictionary[str, Operator] = WeakValueDictionary()
_fallbacks: dict[str, Kernel] = {}
_loaders: dict[str, Callable[[], object]] = {}
overloads: dict[str, tuple[Operator, ...]] = {}  # the defined ones, by name without the overload
on_next_removal: list[Callable[[], object]] = []  # for those who cache what they looked up


def load_on_first_use(namespace: str, loader: Callable[[], object]) -> None:
    """Have `loader` import a namespace's operators before anything else touches it."""
    _loaders[namespace] = loader


def load(namespace: str) -> None:
    """Run the namespace's loader. It is an import, so Python makes other threads wait for it."""
    if loader := _loaders.get(namespace):
        loader()


def namespaces() -> list[str]:
    """Those that have operators, loaded or not."""
    return sorted({*_loaders, *(name.partition("::")[0] for name in list(overloads))})


def find(name: str) -> Operator | None:
    """The operator with that full name, defined or not."""
    load(name.partition("::")[0])
    return _operators.get(name)


def _entry(name: str) -> Operator:
    return _operators.get(name) or _operators.setdefault(name, Operator(name))


def _check(declaration: Declaration | None, kernel: Kernel) -> None:
    if declaration and kernel.signature is not None:
        check_kernel(declaration.binder.schema, kernel.signature)


def define(declaration: Declaration) -> tuple[Operator, Undo]:
    schema = declaration.binder.schema
    with lock:
        op = _entry(schema.full_name)
        if op.declaration is not None:
            raise RegistrationError(
                f"{op.name} is defined twice:\n"
                f"  first at {op.declaration.site}\n  again at {declaration.site}\n"
                "Choose another overload name, or open the first Library again to replace it.",
                ErrorCode.RegistrationAlreadyRegistered,
            )
        for kernel in op.kernels:
            _check(declaration, kernel)
        op.declare(declaration, _fallbacks)
        overloads[schema.name] = (*overloads.get(schema.name, ()), op)

    def undo() -> None:
        overloads[schema.name] = tuple(o for o in overloads[schema.name] if o is not op)
        if not overloads[schema.name]:
            del overloads[schema.name]
        op.declare(None, _fallbacks)
        while on_next_removal:
            on_next_removal.pop()()

    return op, undo


def add_kernel(name: str, kernel: Kernel) -> Undo:
    with lock:
        op = _entry(name)
        _check(op.declaration, kernel)
        op.kernels = [*op.kernels, kernel]
        op.refresh(_fallbacks)

    def undo() -> None:
        op.kernels = [other for other in op.kernels if other is not kernel]
        op.refresh(_fallbacks)

    return undo


def add_fallback(kernel: Kernel) -> Undo:
    with lock:
        if kernel.key in _fallbacks:
            raise RegistrationError(
                f"{kernel.key} has a fallback already, and fallbacks do not stack:\n"
                f"  first at {_fallbacks[kernel.key].site}\n  again at {kernel.site}\n"
                "Remove the first, or register kernels for single operators.",
                ErrorCode.RegistrationAlreadyRegistered,
            )
        _fallbacks[kernel.key] = kernel
        _refresh_all()

    def undo() -> None:
        del _fallbacks[kernel.key]
        _refresh_all()

    return undo


def _refresh_all() -> None:
    for op in list(_operators.values()):
        op.refresh(_fallbacks)
