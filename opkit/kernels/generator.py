"""The one source of random numbers, which all threads share."""

import numpy as np

from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.core.locks import freed_in_child, new_lock

_lock = new_lock()
# Made on first use, and annotated in quotes: merely naming np.random imports it.
_generator: "np.random.Generator | None" = None


def manual_seed(seed: int) -> None:
    """Make the random operators repeatable: the same calls after the same seed draw the same."""
    global _generator
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
        raise ArgumentError(f"manual_seed: 'seed' must be an int, found {type(seed).__name__}.")
    if not -(2**63) <= seed < 2**64:
        raise InvalidValueError("manual_seed: 'seed' must fit in 64 bits, signed or unsigned.")
    with _lock:
        _generator = _new_generator(int(seed) % 2**64)


def generator() -> "np.random.Generator":
    """It locks itself for each draw, so a kernel that draws once gets an unbroken run."""
    global _generator
    with _lock:
        if _generator is None:
            _generator = _new_generator(None)
        return _generator


def _new_generator(seed: int | None) -> "np.random.Generator":
    made = np.random.default_rng(seed)
    freed_in_child(made.bit_generator.lock)
    return made
