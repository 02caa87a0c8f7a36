"""Dispatch keys and key sets. They sit in core, as in PyTorch's c10, since tensors carry them.

A key set is one word, with a bit for each backend and a bit for each functionality. Dense and
Autograd exist once per backend: they pair with the highest backend bit to name a key.
"""

import functools
from collections.abc import Iterator

from opkit.core.errors import InvalidValueError, did_you_mean

# Both from low priority to high.
BACKENDS = ("CPU", "CUDA", "PrivateUse1", "Meta")
_FUNCTIONALITIES = (
    "Dense",
    "FPGA",
    "BackendSelect",
    "Python",
    "ADInplaceOrView",
    "AutogradOther",
    "Autograd",
    "AutocastCPU",
    "AutocastCUDA",
    "AutocastPrivateUse1",
)
_PER_BACKEND = {"Dense": "", "Autograd": "Autograd"}  # the prefix of the keys' names

_BIT = {name: 1 << place for place, name in enumerate((*BACKENDS, *_FUNCTIONALITIES))}
BACKEND_BITS = _BIT["Dense"] - 1


def _runtime_keys() -> Iterator[tuple[str, int]]:
    yield "Undefined", 0
    for functionality in _FUNCTIONALITIES:
        if functionality in _PER_BACKEND:
            for backend in BACKENDS:
                yield _PER_BACKEND[functionality] + backend, _BIT[functionality] | _BIT[backend]
        else:
            yield functionality, _BIT[functionality]


KEY_BITS = dict(_runtime_keys())  # every key that a call can land on, from low to high
BACKEND_KEYS = (*BACKENDS, "FPGA")
AUTOGRAD_KEYS = tuple(key for key in KEY_BITS if key.startswith("Autograd"))
AUTOCAST_KEYS = tuple(key for key in KEY_BITS if key.startswith("Autocast"))


def bits_of(key: str) -> int:
    """The bits of a key. "Autograd" stands for all the Autograd keys."""
    if key == "Autograd":
        return _BIT["Autograd"] | _BIT["AutogradOther"]
    if not isinstance(key, str) or key not in KEY_BITS:
        raise InvalidValueError(
            f"unknown dispatch key {key!r}.{did_you_mean(key, KEY_BITS)}\n"
            f"There are {', '.join(KEY_BITS)}."
        )
    return KEY_BITS[key]


def bits_below(key: str) -> int:
    """A mask that keeps the backends, and the functionalities of lower priority than `key`."""
    functionality = bits_of(key) & ~BACKEND_BITS
    return max((functionality & -functionality) - 1, BACKEND_BITS)


class KeySet(int):
    """A set of dispatch keys. It iterates from the highest priority down."""

    __slots__ = ()

    @classmethod
    def of(cls, *keys: str) -> "KeySet":
        """The set that holds `keys`."""
        bits = 0
        for key in keys:
            bits |= bits_of(key)
        return cls(bits)

    @functools.cache  # noqa: B019  (every redispatch asks, and there are few key sets)
    def below(self, key: str) -> "KeySet":
        """Only the keys of lower priority than `key`: what a kernel on `key` redispatches with."""
        return KeySet(self & bits_below(key))

    def reachable(self) -> list[str]:
        """The keys that a call can land on: per-backend keys count for the highest backend only."""
        highest = (1 << (self & BACKEND_BITS).bit_length()) >> 1
        return [key for key in self if KEY_BITS[key] & BACKEND_BITS in (0, highest)]

    def __iter__(self) -> Iterator[str]:
        return (key for key, bits in reversed(KEY_BITS.items()) if bits and self & bits == bits)

    def __repr__(self) -> str:
        return "{" + ", ".join(self) + "}"

    __str__ = __repr__


def tensor_keys(backend: str) -> KeySet:
    """What every tensor of a backend carries, whether or not it requires a gradient."""
    autograd = f"Autograd{backend}" if backend in BACKENDS else "AutogradOther"
    autocast = [key for key in AUTOCAST_KEYS if key == f"Autocast{backend}"]
    return KeySet.of(backend, "ADInplaceOrView", autograd, *autocast)
