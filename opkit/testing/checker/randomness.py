"""A kernel may draw random numbers. Checking it must not use up the user's."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from opkit.kernels.generator import generator


@contextmanager
def random_state_kept(seed: int) -> Iterator[None]:
    """Seed opkit's, NumPy's, Python's and PyTorch's global generators, and put them back after."""
    bits, legacy = generator().bit_generator, np.random.mtrand._rand
    with ExitStack() as undo:
        undo.callback(setattr, bits, "state", bits.state)
        undo.callback(legacy.set_state, legacy.get_state(legacy=False))
        undo.callback(random.setstate, random.getstate())
        bits.state = type(bits)(seed).state
        legacy.seed(seed % 2**32)
        random.seed(seed)
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed % 2**63)
        yield
