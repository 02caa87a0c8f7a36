"""One guarded function that stands for the whole way of a call that keeps being repeated.

Binding, dispatching and passing through Autograd and ADInplaceOrView cost as much in Python as
adding 65,536 floats. For plain CPU tensors they come to nothing but a count of the write. So, as
torch.compile does with its guards, we write down what would have to be the same, and skip them:

    def express(args, kwargs):
        ...
        if not (type(x0) is Tensor and x0.descriptor.key == c3 and ...):
            return None
        fill(x0, x1)
        x1.storage.version += 1
        return x1

Any other call goes the long way, as do all that are traced. A registration drops the function.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Any

from opkit.backends.cpu.calls import NativeCall
from opkit.core.devices import CPU
from opkit.core.errors import OpkitError
from opkit.core.keys import KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.local import ThreadState, local
from opkit.dispatch.operator import Express, Operator
from opkit.dispatch.table import Kernel
from opkit.kernels import libraries
from opkit.kernels.patterns.definition import key_of
from opkit.kernels.patterns.shortcuts import Shortcut

_USUAL = ThreadState()
_KEYS = KeySet((CPU.tensor_keys | _USUAL.included) & _USUAL.allowed)
_compile = functools.lru_cache(maxsize=256)(compile)  # calls of one form share their text


def is_undisturbed(op: Operator, derived: Collection[Kernel]) -> bool:
    """Whether a plain CPU call meets no kernels but those derived from the definition."""
    entries = map(op.table().__getitem__, _KEYS.reachable())
    return all(entry.is_fallthrough or entry.kernel in derived for entry in entries)


def express(op: Operator, shortcut: Shortcut, stack: Stack, any_value: Collection[int]) -> Express:
    """The function for calls like `stack`. Nothing of the user's is pasted into its text."""
    writer = _Writer()
    guards = list(writer.thread_guards())
    for place, value in enumerate(stack):
        guards += writer.guards(f"x{place}", value, place in any_value)
    lines = [
        *writer.binding(op),
        f"if not ({' and '.join(guards)}): return None",
        *writer.running(shortcut, stack),
    ]
    text = "\n    ".join(["def express(args, kwargs):", *lines])
    exec(_compile(text, "<express>", "exec"), writer.names)
    return writer.names["express"]  # type: ignore[no-any-return]


class _Writer:
    """Lines of Python, in which `x0`, `x1`, ... are the arguments, and the values they name.

    `a0`, `a1`, ... are the addresses of their storages.
    """

    def __init__(self) -> None:
        self.names: dict[str, Any] = {"Tensor": Tensor, "key_of": key_of}

    def name(self, value: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name

    def binding(self, op: Operator) -> Iterator[str]:
        """A missing argument gets a value that no guard lets pass."""
        binder = op.binder
        count, defaults = binder.positional, binder.defaults
        keywords = list(binder.places)[count:]
        yield f"if len(args) != {count}:"
        yield f"    if len(args) > {count}: return None"
        yield f"    args += {self.name(tuple(defaults[:count]))}[len(args):]"
        yield f"[{', '.join(f'x{place}' for place in range(count))}] = args"
        yield f"if kwargs and not {self.name(frozenset(keywords))}.issuperset(kwargs): return None"
        for place, keyword in enumerate(keywords, count):
            yield f"x{place} = kwargs.get({self.name(keyword)}, {self.name(defaults[place])})"

    def thread_guards(self) -> Iterator[str]:
        yield f"(state := {self.name(local)}.state).included == {int(_USUAL.included)}"
        yield f"state.allowed == {_USUAL.allowed}"
        yield f"{self.name(libraries.local)}.library == {self.name(libraries.local.library)}"

    def guards(self, x: str, value: Any, any_value: bool = False) -> Iterator[str]:
        if isinstance(value, Tensor):
            yield f"type({x}) is Tensor and {x}.descriptor.key == {self.name(value.descriptor.key)}"
            yield f"({x}.autograd is None or {x}.autograd.is_idle)"
            yield f"{x}.keys is {self.name(CPU.tensor_keys)}"
        elif isinstance(value, list):
            yield f"type({x}) in (list, tuple) and len({x}) == {len(value)}"
            for place, item in enumerate(value):
                yield from self.guards(f"{x}[{place}]", item)
        elif any_value and type(value) in (bool, int, float):
            yield f"type({x}) is {type(value).__name__}"
            if type(value) is int:
                yield f"{-(2**63)} <= {x} < {2**63}"
        else:
            kind, key = self.name(type(value)), self.name(key_of(value))
            yield f"({x} is {self.name(value)} or type({x}) is {kind} and key_of({x}) == {key})"

    def running(self, shortcut: Shortcut, stack: Stack) -> Iterator[str]:
        if shortcut.out is None or shortcut.read_lists:
            listed = (f"[*x{i}]" if isinstance(v, list) else f"x{i}" for i, v in enumerate(stack))
            yield from self.attempt(f"result = {self.name(shortcut.run)}([{', '.join(listed)}])")
            if shortcut.out is not None:
                yield "if result is not None: result.storage.version += 1"
            yield "return result"
            return
        out = f"x{shortcut.out}"
        yield f"storage = {out}.storage"
        yield "if not storage.writable: return None"
        yield f"start = a{shortcut.out} = storage.host_address"
        for i in shortcut.read:  # `Storage.meets`, written out: a call would cost a tenth of all
            is_other = f" and x{i} is not {out}" if shortcut.in_place else ""
            yield f"a{i} = x{i}.storage.host_address"
            yield f"if -storage.nbytes < start - a{i} < x{i}.storage.nbytes{is_other}: return None"
        yield from self.attempt(self.filling(shortcut, stack))
        yield "storage.version += 1"
        yield f"return {out}"

    def filling(self, shortcut: Shortcut, stack: Stack) -> str:
        fill, places = shortcut.fill, shortcut.places
        if not isinstance(fill, NativeCall):
            return f"{self.name(fill)}({', '.join(f'x{place}' for place in places)})"
        words = [
            f"a{i} + x{i}.offset * {stack[i].dtype.itemsize}"
            if isinstance(stack[i], Tensor)
            else f"x{i}"
            for i in places
        ]
        return f"{self.name(fill.run)}({self.name(fill.pack)}({', '.join(words)}))"

    def attempt(self, statement: str) -> Iterator[str]:
        """A kernel that refuses has written nothing, so the long way can word the error."""
        yield f"try: {statement}"
        yield f"except {self.name((OpkitError, MemoryError))}: return None"
