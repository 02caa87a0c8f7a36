"""Coverage: which kernels an operator has, and which of them a call really ran.

This is the only part of the checker that knows how kernels are defined and launched. An operator's
kernels show in a trace. A `Kernel` that Python code launches is seen at its launch, and is also
looked for among the names that the code uses, so that one which never runs can be reported.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from opkit import cpu, cuda
from opkit.backends.launch import launch_hook
from opkit.core.keys import BACKEND_KEYS
from opkit.dispatch.lookup import find_op
from opkit.dispatch.operator import Operator
from opkit.dispatch.table import IMPLICIT, Entry
from opkit.dispatch.tracing import Call, trace
from opkit.kernels.cuda.launch import kernels as built_in_cuda_kernels
from opkit.kernels.patterns.computation import Computation
from opkit.kernels.patterns.definition import ByName, Definition, Plan, definition_of
from opkit.kernels.patterns.general import General

_NOT_THE_USERS = ("opkit", "numpy", "torch")
_DEEPEST = 6  # the longest chain of references that is followed from a kernel's function


class KernelInfo(NamedTuple):
    """One of an operator's kernels, or a function in C++ or CUDA source that its code launches."""

    kind: str  # "portable", "optimized", "C++", or a backend's dispatch key
    owner: str  # the operator's name, or the function's
    source: str = ""  # of a function

    @property
    def key(self) -> str:
        """The dispatch key of the devices that it runs on."""
        return "CPU" if self.kind in ("portable", "optimized", "C++") else self.kind

    @property
    def is_native(self) -> bool:
        """Whether it may work in vectors, threads or blocks."""
        return self.kind not in ("portable", "CPU")

    def named(self, alone: bool) -> str:
        """`alone` says that there is no doubt about which operator is meant."""
        if self.source:
            return f"the {self.kind} function {self.owner}"
        return f"the {self.kind} kernel" + ("" if alone else f" of {self.owner}")


def kernels_of(function: Callable[..., object], built_in_too: bool = True) -> list[KernelInfo]:
    """The kernels that can be found without making a call."""
    found = []
    if isinstance(function, Operator):
        for entry in _entries(function, built_in_too):
            found += [KernelInfo(kind, _owner(function, entry)) for kind in _kinds(function, entry)]
    named = _reachable(_functions(function), containers=False)
    return found + [_native(each) for each in named if isinstance(each, cpu.Kernel | cuda.Kernel)]


def may_launch_cuda(function: Callable[..., object]) -> bool:
    """Whether its code refers to a CUDA `Kernel`, or to the class."""
    found = _reachable(_functions(function), containers=True)
    return any(each is cuda.Kernel or isinstance(each, cuda.Kernel) for each in found)


def uses_a_kernel_of(function: Callable[..., object], op: Operator) -> bool:
    """Whether it is one of the Python functions that the operator is made of, or refers to one."""
    parts = {id(each) for each in _functions(op) if inspect.isfunction(each)}
    return any(id(each) in parts for each in _reachable([function], containers=False))


def libraries_named(function: Callable[..., object]) -> set[str]:
    """The packages that a function's code and annotations refer to, such as "torch"."""
    annotations = getattr(function, "__annotations__", {}).values()
    homes = (
        each.__name__ if isinstance(each, ModuleType) else getattr(each, "__module__", "")
        for each in _reachable([function, *annotations], containers=False)
    )
    return {str(home).partition(".")[0] for home in homes}


def _is_built_in(function: Callable[..., object]) -> bool:
    return isinstance(function, Operator) and not _entries(function, built_in_too=False)


def _definition(op: Operator, entry: Entry) -> Definition[Plan] | None:
    """What the entry's kernel was derived from, unless it was registered by hand."""
    return definition_of(op) if entry.kernel and entry.kernel.is_own else None


def _owner(op: Operator, entry: Entry) -> str:
    """The overloads of a definition share its kernels."""
    if not isinstance(definition := _definition(op, entry), Computation):
        return op.name
    return f"{op.name.partition('::')[0]}::{definition.schema.full_name.split('::')[-1]}"


def _entries(op: Operator, built_in_too: bool) -> list[Entry]:
    table, found = op.table(), []
    for entry in (table[key] for key in BACKEND_KEYS if key != "Meta"):
        if entry.kernel is None or entry.source == "fallback" or entry.is_fallthrough:
            continue
        if built_in_too or not entry.kernel.is_builtin:
            found.append(entry)
    return found


def _kinds(op: Operator, entry: Entry) -> list[str]:
    definition = _definition(op, entry)
    if not isinstance(definition, Computation):
        # A catch-all kernel is run on the CPU, unless a kernel on that key hides it there.
        is_hidden = entry.key == "CUDA" and op.table()["CPU"].source == "CPU"
        return [entry.key] if entry.source == entry.key or is_hidden else []
    if entry.key == "CPU":
        return ["portable", "optimized"] if definition.has_optimized else ["portable"]
    return ["CUDA"] if entry.key == "CUDA" and definition.has_cuda else []


def _native(kernel: cpu.Kernel | cuda.Kernel) -> KernelInfo:
    """The instances of a template count as one."""
    kind = "CUDA" if isinstance(kernel, cuda.Kernel) else "C++"
    return KernelInfo(kind, kernel.name.partition("<")[0].strip(), kernel.source)


def _functions(function: Callable[..., object]) -> list[object]:
    """The Python functions that serve as its kernels."""
    if not isinstance(function, Operator):
        return [function]
    found: list[object] = []
    for entry in _entries(function, built_in_too=False):
        if (definition := _definition(function, entry)) is None:
            found.append(entry.kernel and entry.kernel.function)
        else:
            kernels = definition.kernels.values() if isinstance(definition, General) else ()
            parts = (*vars(definition).values(), *kernels)
            found += [part.function for part in parts if isinstance(part, ByName)]
    return found


def _reachable(roots: list[object], containers: bool) -> list[object]:
    """What their code refers to by name, what that refers to, and so on."""
    seen: dict[int, object] = {}
    level: list[tuple[object, tuple[str, ...]]] = [(root, ()) for root in roots]
    for _ in range(_DEEPEST):
        seen |= {id(value): value for value, _ in level}
        found = [pair for each in level for pair in _references(*each, containers)]
        level = list({id(pair[0]): pair for pair in found if id(pair[0]) not in seen}.values())
    return list(seen.values())


def _references(
    value: object, names: tuple[str, ...], containers: bool
) -> list[tuple[object, tuple[str, ...]]]:
    """What `value` refers to. `names` are those in the code that led here: its attributes."""
    found: list[object]
    if isinstance(value, FunctionType):
        found = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        found += [cell.cell_contents for cell in value.__closure__ or () if _is_set(cell)]
        if str(value.__module__).partition(".")[0] not in _NOT_THE_USERS:
            names = _names(value.__code__)
            found += [value.__globals__.get(name) for name in names]
    elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
        found, names = [value.__func__, value.__self__], _names(value.__func__.__code__)
    elif isinstance(value, functools.partial):
        found = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, list | tuple | dict):
        found = list(value.values() if isinstance(value, dict) else value)[: 256 * containers]
    else:
        found = [inspect.getattr_static(value, name, None) for name in (*names, "__wrapped__")]
        if isinstance(call := vars(type(value)).get("__call__"), FunctionType):
            found += [call, *map(getattr(value, "__dict__", {}).get, _names(call.__code__))]
    return [(each, names) for each in found]


def _names(code: CodeType) -> tuple[str, ...]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each)]
    return (*code.co_names, *inner)


def _is_set(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


class Coverage:
    """Learns from the calls of one operator which kernels it has, and which each call runs.

    The kernels of the user's operators that it calls count as its own. opkit's do not.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.is_built_in = _is_built_in(function)
        self.kernels = dict.fromkeys(kernels_of(function))
        self.may_launch_cuda = may_launch_cuda(function)
        self._called: dict[str, Operator | None] = {}

    @contextmanager
    def watch(self) -> Iterator[set[KernelInfo]]:
        """Gives a set that holds, after the block, the kernels that ran in it."""
        ran: set[KernelInfo] = set()

        def launched(kernel: object) -> None:
            assert isinstance(kernel, cpu.Kernel | cuda.Kernel)
            if kernel not in built_in_cuda_kernels.values():
                ran.add(_native(kernel))

        with trace() as calls, launch_hook(launched):
            yield ran
        self.kernels |= dict.fromkeys(sorted(ran))
        ran.update(kernel for call in calls if (kernel := self._kernel(call)) in self.kernels)

    def _kernel(self, call: Call) -> KernelInfo | None:
        if call.op not in self._called:
            op = self._called[call.op] = find_op(call.op)
            if op and not _is_built_in(op):
                self.kernels |= dict.fromkeys(kernels_of(op, built_in_too=False))
                self.may_launch_cuda |= may_launch_cuda(op)
        op = self._called[call.op]
        key = call.key.removeprefix("Autograd") if call.entry.source == IMPLICIT else call.key
        if op is None or key not in BACKEND_KEYS or call.entry.source == "fallback":
            return None
        is_derived = isinstance(_definition(op, call.entry), Computation)
        return KernelInfo(
            (call.library or "portable") if is_derived else key, _owner(op, call.entry)
        )
