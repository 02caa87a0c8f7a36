"""Launching the functions of the `.cpp` files that lie beside the operators' definitions."""

import functools
from pathlib import Path

import numpy as np

from opkit.backends import sources
from opkit.backends.cpu.kernel import BuiltinKernel, CpuLaunch
from opkit.backends.launch import Schedule
from opkit.backends.loop_ir import c_type
from opkit.core.dims import Dim

KERNELS = Path(__file__).parents[1]  # an `#include` is relative to this folder


@functools.cache
def kernel(file: Path, name: str, *template: object) -> BuiltinKernel:
    """The function `name` of `file`, with its template arguments."""
    arguments = f"<{', '.join(map(_argument, template))}>" if template else ""
    return BuiltinKernel(
        sources.with_includes(sources.read(file), KERNELS), name + arguments, strided=True
    )


def _argument(value: object) -> str:
    if isinstance(value, np.dtype):
        return c_type(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def launch(
    schedule: Schedule, function: BuiltinKernel, count: Dim, *arguments: object, cost: float = 1.0
) -> None:
    """Add a launch on `count` items. `cost` is its work for each byte, where a copy's is 1."""
    schedule.add(CpuLaunch(function.name, arguments, function, count, cost))
