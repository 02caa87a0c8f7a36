"""The devices "sim" and "cuda". Both have the CUDA key, and load their drivers on first use."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from opkit.core.devices import DEVICES, Device
from opkit.core.dtypes import Array

if TYPE_CHECKING:
    from opkit.backends.cuda.driver import Driver

_DRIVERS = {"sim": ("simulator.driver", "Simulator"), "cuda": ("cupy_driver", "CuPyDriver")}


@functools.cache
def driver(device: str) -> "Driver":
    """The driver of "sim" or "cuda". One that cannot work here raises a DeviceError."""
    module, name = _DRIVERS[device]
    loaded: Driver = getattr(importlib.import_module(f"opkit.backends.cuda.{module}"), name)()
    return loaded


class DriverMemory:
    """Stands for a driver that may not be loaded yet."""

    def __init__(self, device: str) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> Any:
        return driver(self.device).allocate(nbytes)

    def read(self, buffer: Any) -> Array:
        return driver(self.device).read(buffer)

    def write(self, buffer: Any, data: Array) -> None:
        driver(self.device).write(buffer, data)


CUDA_DEVICES = {name: Device(name, "CUDA", DriverMemory(name)) for name in _DRIVERS}
DEVICES.update(CUDA_DEVICES)


def has_driver(device: Device) -> bool:
    """Whether it runs CUDA source. A device that a user adds may have the CUDA key and not."""
    return CUDA_DEVICES.get(device.name) is device
