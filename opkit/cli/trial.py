"""The kernel that `opkit doctor` runs on a device. It runs in a process of its own."""

import opkit as ok
from opkit.backends.cuda.cupy_driver import CuPyDriver
from opkit.backends.cuda.devices import driver

_NUMBERS = [float(n) for n in range(100)]  # several vectors and warps, and a part of one more


def main(device: str) -> int:
    """Prints what ran, or why nothing did, and returns an exit status."""
    try:
        print(_try(device))
    except ok.OpkitError as error:
        print(error)
        return 1
    return 0


def _try(device: str) -> str:
    x = ok.tensor(_NUMBERS, device=device)
    with ok.kernel_library("optimized"):
        library = ok.explain(ok.ops.aten.add, x, x).library
        y = ok.ops.aten.add(x, x)
    if y.descriptor != x.descriptor:
        raise ok.DeviceError(f"its kernel for x + x gives {y.descriptor} for {x.descriptor}")
    if device == "meta":
        return "shapes and dtypes without data"
    for number, found in zip(_NUMBERS, y.tolist(), strict=True):
        if found != 2 * number:
            raise ok.DeviceError(f"its kernel says that {number} + {number} is {found}")
    if device != "cpu":
        used = driver(device)
        return used.name if isinstance(used, CuPyDriver) else "CUDA kernels on the CPU, with checks"
    if library != "optimized":
        return "portable NumPy kernels only, since no C++ compiler works"
    threads = ok.cpu.get_num_threads()
    return f"optimized C++ kernels, on {threads} threads (set OPKIT_NUM_THREADS to change that)"
