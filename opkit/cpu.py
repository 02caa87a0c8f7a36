"""Your own C++ kernels, and the threads that they and the optimized library run on."""

from opkit.backends.cpu.checked import checked_kernels as checked
from opkit.backends.cpu.kernel import Kernel
from opkit.backends.cpu.threads import get_num_threads, set_num_threads

__all__ = ["Kernel", "checked", "get_num_threads", "set_num_threads"]
