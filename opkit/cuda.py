"""Your own CUDA C++ kernels, on a GPU ("cuda") or on the simulator that checks them ("sim")."""

from opkit.backends.cuda.cards import get_simulated_card, set_simulated_card
from opkit.backends.cuda.devices import is_available
from opkit.backends.cuda.kernel import Kernel
from opkit.backends.cuda.module import Module
from opkit.backends.cuda.profile import Profile
from opkit.backends.faults import KernelFault

__all__ = [
    "Kernel",
    "KernelFault",
    "Module",
    "Profile",
    "get_simulated_card",
    "is_available",
    "set_simulated_card",
]
