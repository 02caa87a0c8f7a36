"""One overload of an operator, and the path of every call: bind, gather keys, look up, run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from opkit.core.errors import ArgumentError, ErrorCode, RegistrationError, UnsupportedError
from opkit.core.keys import BACKEND_BITS, BACKEND_KEYS, KeySet
from opkit.core.locks import cached_property
from opkit.core.tensor import Tensor
from opkit.dispatch import tracing
from opkit.dispatch.binding import Binder, Stack, boxed, tensors_in
from opkit.dispatch.definition import Definition, Tag
from opkit.dispatch.local import local
from opkit.dispatch.schema import Schema
from opkit.dispatch.sites import Site
from opkit.dispatch.table import AMBIGUOUS, Entry, Kernel, Table

BoxedKernel: TypeAlias = Callable[["Operator", KeySet, Stack], Any]
Route: TypeAlias = tuple[BoxedKernel, KeySet]

# By key, for the operators that are derived from a definition. A library's fallback outranks these.
definition_fallbacks: dict[str, Kernel] = {}


class Declaration(NamedTuple):
    """What `Library.define` registers."""

    binder: Binder
    site: Site
    definition: Definition | None
    tags: frozenset[Tag]


def winner(table: Table, keys: KeySet) -> Entry:
    """The entry of the highest key that is not a fallthrough."""
    for key in keys.reachable():
        if not table[key].is_fallthrough:
            return table[key]
    return table["Undefined"]


class _Routes:
    """The winner for each key set met so far, so that a call costs one lookup."""

    def __init__(self, make_table: Callable[[], Table], declaration: Declaration | None) -> None:
        self._make_table = make_table
        self.schema = declaration.binder.schema if declaration else None
        self.known: dict[int, Route] = {}

    @cached_property
    def table(self) -> Table:
        """Made at the first call, since each registration replaces it."""
        return self._make_table()

    def add(self, bits: int) -> Route:
        if not isinstance(bits, int):
            raise ArgumentError(f"{self.table.name}: redispatch takes a KeySet, found {bits!r}.")
        keys = KeySet(bits & ~tracing.FLAGS)
        entry = winner(self.table, keys)
        run: BoxedKernel
        if self.schema is None:  # the definition was removed while this call was under way
            raise _undefined(self.table.name)
        if entry.kernel is None or entry.is_fallthrough:
            run = functools.partial(_refuse, entry)
        elif entry.kernel.boxed:
            run = entry.kernel.function
        else:
            run = boxed(self.schema, entry.kernel.function, entry.kernel.signature)
        if bits & tracing.TRACED:
            run = tracing.recording(run, entry, bool(bits & tracing.REDISPATCHED))
        self.known[bits] = run, keys
        return run, keys


class Operator:
    """A schema and its kernels. Get one from `ok.ops` or `ok.find_op`, and call it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.declaration: Declaration | None = None
        self.kernels: list[Kernel] = []  # oldest first; the newest on each key is the active one
        self.refresh({})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call this overload, with the arguments of its schema."""
        binder = self.binder
        return self.dispatch(binder, binder.bind(args, kwargs))

    def dispatch(self, binder: Binder, stack: Stack) -> Any:
        """Run the kernel that the stack's tensors and the thread's keys select."""
        state = local.state
        bits = state.included
        for place in binder.tensor_places:
            value = stack[place]
            if type(value) is Tensor:
                bits |= value.keys
            else:
                for tensor in tensors_in(value):
                    bits |= tensor.keys
        bits &= state.allowed
        run, keys = self.routes.known.get(bits) or self.routes.add(bits)
        return run(self, keys, stack)

    def redispatch(self, keys: int, stack: Stack) -> Any:
        """From a boxed kernel, pass the call on: `op.redispatch(keys.below("Autograd"), stack)`."""
        if tracing.tracers and isinstance(keys, int):
            keys |= local.state.redispatch_flags
        run, keys = self.routes.known.get(keys) or self.routes.add(keys)
        return run(self, keys, stack)

    def call_boxed(self, stack: Sequence[Any]) -> list[Any]:
        """Call with one value for each argument, in the schema's order. Returns one per return."""
        if not isinstance(stack, list | tuple):
            raise ArgumentError(f"{self.name}: a stack is a list, found {type(stack).__name__}.")
        binder = self.binder
        result = self.dispatch(binder, binder.bind(stack, None))
        return [result] if len(binder.schema.returns) == 1 else list(result or ())

    @cached_property
    def binder(self) -> Binder:
        """`declare` sets an attribute that hides this, so it runs only if there is no schema."""
        raise _undefined(self.name)

    @property
    def schema(self) -> Schema:
        """Its signature. It raises if the operator is no longer defined."""
        return self.binder.schema

    @property
    def definition(self) -> Definition | None:
        """What its kernels were derived from, if it was defined through `opkit.kernels`."""
        declaration = self.declaration
        return declaration.definition if declaration else None

    @property
    def tags(self) -> frozenset[Tag]:
        """Facts that its schema does not tell, such as `Tag.pointwise`."""
        declaration = self.declaration
        return declaration.tags if declaration else frozenset()

    def table(self) -> Table:
        """Which kernel serves each key, and by which rule."""
        return Table(self.name, self._active(), self._fallbacks)

    def refresh(self, fallbacks: Mapping[str, Kernel]) -> None:
        """Recompute the table. One assignment swaps it in, so calls need no lock."""
        self.declare(self.declaration, fallbacks)

    def declare(self, declaration: Declaration | None, fallbacks: Mapping[str, Kernel]) -> None:
        """Set or remove the schema. The table comes first: who sees a schema may call at once."""
        is_derived = declaration is not None and declaration.definition is not None
        self._fallbacks = {**definition_fallbacks, **fallbacks} if is_derived else fallbacks
        table = functools.partial(Table, self.name, self._active(), dict(self._fallbacks))
        self.routes = _Routes(table, declaration)
        if declaration is not None:
            self.binder = declaration.binder
        elif self.declaration is not None:
            del self.binder
        self.declaration = declaration

    def _active(self) -> dict[str, Kernel]:
        return {kernel.key: kernel for kernel in self.kernels}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of whatever holds an operator, such as a graph, holds the same operator."""
        return _unpickled, (self.schema.full_name,)

    def __repr__(self) -> str:
        declaration = self.declaration
        shown = declaration.binder.schema if declaration else f"{self.name}, not defined"
        return f"<operator {shown}>"


def _unpickled(name: str) -> Operator:
    from opkit.dispatch.lookup import find_op  # it imports this module

    if (found := find_op(name)) is None:
        problem = f"the pickle holds the operator {name}. Define that before loading it."
        raise RegistrationError(problem, ErrorCode.OperatorMissing)
    return found


def _undefined(name: str) -> RegistrationError:
    return RegistrationError(
        f"{name} is no longer defined: its library was closed or opened again.\n"
        "Define it again with Library.define.",
        ErrorCode.OperatorMissing,
    )


def _refuse(entry: Entry, op: Operator, keys: KeySet, stack: Stack) -> NoReturn:
    raise refusal(op, entry, keys)


def refusal(op: Operator, entry: Entry, keys: KeySet) -> UnsupportedError:
    """Why there is no kernel to run, and what to do about it."""
    namespace, name = op.name.split("::")
    has = ", ".join(dict.fromkeys(kernel.key for kernel in op.kernels))
    has = f"has kernels for {has}" if has else "has no kernel at all"
    problem = f"needs a kernel for {entry.key} with these arguments, but {has}."
    remedy, key = "Register one:", f', "{entry.key}"'
    if entry.rule == AMBIGUOUS:
        problem = f"is ambiguous on AutogradOther: {entry.why}."
        remedy = "Register a kernel on that key itself:"
    elif entry.key == "Undefined":
        why = "its backend is masked" if keys & BACKEND_BITS else "no tensor brings a backend"
        problem = f"has no key left to dispatch on, since {why}. It {has}."
        remedy, key = "Register a catch-all kernel, or one on BackendSelect:", ""
        if op.binder.tensor_places and not keys & BACKEND_BITS:  # cat([]), or add(1, 2)
            remedy = "Pass at least one tensor, or register a catch-all kernel:"
    elif entry.key == "Meta":
        remedy = "Register a Meta kernel, which returns empty tensors of the right shape:"
    elif entry.key in BACKEND_KEYS and op.kernels:
        remedy = "Move the tensors to a device that it serves, or register a kernel:"
    # A name of its own, or following this advice for a second kernel would close the first library.
    library = f"{name} on {entry.key}" if key else f"{name} catch-all"
    example = f'ok.Library("{namespace}", "{library}").impl("{name}", kernel{key})'
    return UnsupportedError(
        f"{op.name} {problem}\n{remedy}\n  {example}", ErrorCode.OperatorMissing
    )
