"""The dispatch table: which kernel serves each key, by the rules of PyTorch's OperatorEntry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Signature
from typing import Any, NamedTuple, NoReturn

from opkit.core.errors import OpkitError, did_you_mean
from opkit.core.keys import AUTOGRAD_KEYS, BACKEND_KEYS, KEY_BITS
from opkit.core.text import aligned
from opkit.dispatch.sites import Site, unwrapped

# Alias keys. No tensor carries one: each stands for several keys when the table is computed.
IMPLICIT = "CompositeImplicitAutograd"
EXPLICIT = "CompositeExplicitAutograd"
NON_FUNCTIONAL = "CompositeExplicitAutogradNonFunctional"
ALIAS_KEYS = (IMPLICIT, EXPLICIT, NON_FUNCTIONAL, "Autograd")

AMBIGUOUS = "ambiguous autogradother"


def fallthrough() -> None:
    """Register this in place of a kernel, and calls skip the key at no cost."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One registration of a function under a key."""

    function: Callable[..., Any]
    key: str
    boxed: bool
    site: Site
    signature: Signature | None = None  # of a plain kernel, where Python can tell it
    is_builtin: bool = False  # whether one of opkit's own libraries registered it
    is_derived: bool = False  # whether a pattern made it from a definition

    @property
    def is_own(self) -> bool:
        """Whether opkit wrote it, and so knows what it does."""
        return self.is_builtin or self.is_derived

    @property
    def name(self) -> str:
        function = unwrapped(self.function)
        return getattr(function, "__qualname__", type(function).__qualname__)

    def __repr__(self) -> str:
        return "fallthrough" if self.function is fallthrough else f"{self.name} ({self.site})"


class Entry(NamedTuple):
    """A row of the table. `rule` is the label that PyTorch's own table dump gives it."""

    key: str
    source: str | None  # the key that the kernel was registered under, "fallback" or None
    rule: str
    kernel: Kernel | None

    @property
    def is_fallthrough(self) -> bool:
        """Whether calls skip this key."""
        return self.kernel is not None and self.kernel.function is fallthrough

    @property
    def why(self) -> str:
        """The rule that filled this row, as a phrase."""
        return {
            "kernel": f"registered on {self.key} itself",
            "default backend kernel": f"{self.source} serves it, as it has no kernel of its own",
            "math kernel": f"{IMPLICIT} serves it, and hides no backend's kernel here",
            "autograd kernel": "nothing else serves it, so the kernel registered on Autograd does",
            "backend fallback": f"the operator has nothing for {self.key}, so its fallback serves",
            AMBIGUOUS: f"{IMPLICIT} would hide the FPGA kernel, and skipping it would fail others",
            "missing": f"nothing is registered that serves {self.key}",
        }[self.rule]

    def to_dict(self) -> dict[str, Any]:
        """As plain data."""
        kernel = self.kernel
        file, line = kernel.site if kernel else (None, None)
        described = {"key": self.key, "source": self.source, "rule": self.rule, "why": self.why}
        return described | {"kernel": kernel and kernel.name, "file": file, "line": line}


def compute_entry(key: str, kernels: Mapping[str, Kernel], fallback: Kernel | None) -> Entry:
    """The first rule that applies wins. `kernels` holds the newest kernel of each key."""
    if key in kernels:
        return Entry(key, key, "kernel", kernels[key])
    is_backend = key == "Undefined" or key in BACKEND_KEYS
    for alias in (NON_FUNCTIONAL, EXPLICIT):
        if is_backend and alias in kernels:
            return Entry(key, alias, "default backend kernel", kernels[alias])
    if IMPLICIT in kernels and (is_backend or key in AUTOGRAD_KEYS):
        if key == "AutogradOther" and "FPGA" in kernels:
            return Entry(key, None, AMBIGUOUS, None)
        # On an Autograd key it would run first, and hide the backend's own kernel.
        if EXPLICIT not in kernels and key.removeprefix("Autograd") not in kernels:
            return Entry(key, IMPLICIT, "math kernel", kernels[IMPLICIT])
    if key in AUTOGRAD_KEYS and "Autograd" in kernels:
        return Entry(key, "Autograd", "autograd kernel", kernels["Autograd"])
    if fallback is not None:
        return Entry(key, "fallback", "backend fallback", fallback)
    return Entry(key, None, "missing", None)


class UnknownKeyError(OpkitError, KeyError):
    """A table has no row of that name."""

    __str__ = Exception.__str__  # KeyError's would quote the message


class Table(dict[str, Entry]):
    """An operator's entry for every key, from the highest priority to the lowest."""

    def __init__(
        self, name: str, kernels: Mapping[str, Kernel], fallbacks: Mapping[str, Kernel]
    ) -> None:
        for key in reversed(KEY_BITS):
            self[key] = compute_entry(key, kernels, fallbacks.get(key))
        self.name = name

    def __missing__(self, key: str) -> NoReturn:
        if key in ALIAS_KEYS:
            served = ", ".join(entry.key for entry in self.values() if entry.source == key)
            raise UnknownKeyError(
                f"{self.name}: {key} is an alias, which has no row of its own.\n"
                f"Here it is the source of {served or 'no row'}."
            )
        raise UnknownKeyError(
            f"{self.name}: there is no key {key!r}.{did_you_mean(key, self)}\n"
            f"The keys are {', '.join(self)}."
        )

    def to_dict(self) -> dict[str, Any]:
        """As plain data."""
        return {key: entry.to_dict() for key, entry in self.items()}

    def __repr__(self) -> str:
        rows = [("key", "source", "rule", "kernel")]
        rows += [(e.key, e.source or "-", e.rule, str(e.kernel or "-")) for e in self.values()]
        return "\n".join([self.name, *aligned(rows)])
