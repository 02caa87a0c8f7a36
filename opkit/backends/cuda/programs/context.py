"""A program's state on the device, which CUDA calls its context: memory, variables and kernels."""

import contextlib
import io
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opkit.backends.cuda import sources
from opkit.backends.cuda.cards import Card
from opkit.backends.cuda.profile import summary
from opkit.backends.cuda.programs.build import KEY_LENGTH
from opkit.backends.cuda.programs.device_code import Kernel, Unit
from opkit.backends.cuda.programs.memory import Memory
from opkit.backends.cuda.programs.messages import Notes, host_fault, launched_at, only_a_stand_in
from opkit.backends.cuda.programs.process import Process
from opkit.backends.cuda.programs.streams import Streams
from opkit.backends.cuda.simulator.builder import Array
from opkit.backends.cuda.simulator.driver import Simulator
from opkit.backends.cuda.simulator.regions import Allocation, ProgramLaunch
from opkit.backends.cuda.simulator.translate import REGION_SHIFT, address
from opkit.backends.faults import Dim3


class Settings(NamedTuple):
    """How a program is run."""

    timeout: float = 10.0  # the seconds that one block may take
    keep_going: bool = False  # after a fault, where that is possible
    relay: bool = False  # its output goes through sys.stdout, as a notebook needs
    profile: bool = False  # the first launch of each kernel in each shape


class Shape(NamedTuple):
    """What stands between <<< and >>>, but for the stream."""

    grid: Dim3
    block: Dim3
    shared_bytes: int


class Context:
    def __init__(
        self, process: Process, device_code: Mapping[str, str], card: Card, settings: Settings
    ) -> None:
        self.process, self.settings, self.notes = process, settings, Notes()
        self.simulator, self.streams = Simulator(), Streams()
        self.units = {key: Unit(key, code, card) for key, code in device_code.items()}
        self.kernels: dict[int, Kernel] = {}  # by the address of the host's stub
        self.seconds_compiling = 0.0
        self._symbols: dict[int, tuple[Unit, str]] = {}  # by the address of the host's stand-in
        self._printed: list[str] = []
        self._watched: list[tuple[int, int, bool]] = []
        self._profiled: set[tuple[Kernel, Shape]] = set()
        # The first regions are for the variables that a kernel has to itself, as __shared__ ones.
        first = 1 + max((len(unit.module.variables) for unit in self.units.values()), default=0)
        self.memory = Memory(self.simulator, process, first)
        for unit in self.units.values():
            for variable in unit.variables.values():
                self.memory.add(variable)
        self.reset_variables()

    def reset_variables(self) -> None:
        for unit in self.units.values():
            for symbol, variable in unit.variables.items():
                self.memory.write(address(variable.number), unit.first_value(symbol))

    def register(self, key_at: int, stand_in: int, name_at: int, length: int) -> None:
        """Before `main`, the program says by which address it knows each kernel and variable."""
        unit = self.units[self.process.read(key_at, KEY_LENGTH).decode()]
        name = self.process.read(name_at, length).decode()
        escaped = "".join(chr(byte) if byte < 128 else f"\\{byte:02X}" for byte in name.encode())
        symbol = f"@{name}" if name.isascii() else f'@"{escaped}"'
        if symbol in unit.module.functions:
            self.kernels[stand_in] = Kernel(unit, symbol)
        elif symbol in unit.module.variables:
            self._symbols[stand_in] = unit, symbol
            if (variable := unit.variables.get(symbol)) and variable.maker == "__managed__":
                self.memory.manage(variable, stand_in)

    def show_value(self, stand_in: int) -> None:
        """The host can read a variable that is const."""
        if variable := self.stood_for(stand_in):
            self.process.write(stand_in, self.memory.read(address(variable.number), variable.size))

    def stood_for(self, pointer: int) -> Allocation | None:
        """The variable, if this is the address of a stand-in that is not the variable itself."""
        unit, symbol = self._symbols.get(pointer, (None, ""))
        variable = unit.variables.get(symbol) if unit else None
        return variable if variable and not variable.host else None

    def variable(self, stand_in: int) -> Allocation | None:
        if stand_in not in self._symbols:
            return None
        unit, symbol = self._symbols[stand_in]
        if symbol not in unit.variables:
            raise unit.function_pointer_error(symbol)
        return unit.variables[symbol]

    def shape(self, grid_at: int, block_at: int, shared_bytes: int) -> Shape:
        (x, y, z), (i, j, k) = self.process.load(grid_at, "3I"), self.process.load(block_at, "3I")
        return Shape((x, y, z), (i, j, k), shared_bytes)

    def launch(
        self,
        kernel: Kernel,
        shape: Shape,
        stream: int,
        arguments_at: int,
        site: str,
        cooperative: bool = False,
    ) -> None:
        """Run the kernel to its end. `arguments_at` is an array of pointers to its arguments."""
        places = self.process.load(arguments_at, f"{len(kernel.parameters)}Q")
        values = [
            self.process.read(at, parameter.size)
            for at, parameter in zip(places, kernel.parameters, strict=True)
        ]
        for value in values:
            self.memory.note_pointers(value)
        before = self.memory.move_to_device()
        start = time.perf_counter()
        compiled = kernel.compiled(sees_host=bool(self.memory.shared))
        self.seconds_compiling += time.perf_counter() - start
        arrays = [np.frombuffer(value, np.uint8) for value in values]
        arrays.append(self.memory.host_table())
        (grid, block, shared), (timeout, keep_going, *_) = shape, self.settings
        launch = ProgramLaunch(grid, block, arrays, shared, timeout, keep_going, cooperative)
        self._describe_memory(launch, kernel, values)
        constants = self._constants(kernel)
        # Counting is slow, and a timing loop would repeat the same table.
        is_profiled = self.settings.profile and (kernel, shape) not in self._profiled
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            outcome = self.simulator.run(compiled, launch, touches=int(is_profiled))
        self._printed.append(printed.getvalue())
        for fault in outcome.survived:
            self.notes.survive(launched_at(fault, site))
        if outcome.fault:
            variables = filter(None, map(self.stood_for, launch.host_pointers.values()))
            raise launched_at(outcome.fault, site, *map(only_a_stand_in, variables))
        if constants != self._constants(kernel):
            story = f"{kernel.name} writes to constant memory."
            raise host_fault("crash", site, story, "Only the host may write to it.")
        work = self.streams.add(stream, f"{kernel.name}, launched at {sources.shown(site)},")
        for use in self.memory.move_to_host(before, work):
            self.streams.note(use)
        if is_profiled:
            self._profiled.add((kernel, shape))
            found = summary(compiled, launch, outcome)
            self.notes.say(f"the launch at {sources.shown(site)}\n{found}\n{found.totals}")

    def _constants(self, kernel: Kernel) -> list[bytearray]:
        variables = (each for each in kernel.variables if each.maker == "__constant__")
        return [self.memory.read(address(each.number), each.size) for each in variables]

    def _describe_memory(
        self, launch: ProgramLaunch, kernel: Kernel, values: list[bytearray]
    ) -> None:
        """A fault calls an allocation by the parameter that points into it."""
        views: dict[int, tuple[Array, int]] = {}
        read: set[int] = set()
        written: set[int] = set()
        launch.host_pointers = {}
        for parameter, value in zip(kernel.parameters, values, strict=True):
            pointer = int.from_bytes(value, "little") if parameter.is_pointer else 0
            if found := self.memory.find(pointer):
                allocation, offset = found
                (read if parameter.is_only_read else written).add(allocation.number)
                if size := parameter.itemsize:
                    shape = [] if offset else [allocation.size // size]
                    views.setdefault(
                        allocation.number, (Array(parameter.name, shape, size), offset)
                    )
            elif pointer and not pointer >> REGION_SHIFT:
                launch.host_pointers[parameter.name] = pointer
        launch.allocations, launch.views = self.memory.regions, views
        # Memory that is only read cannot be in a race, and is far quicker to check.
        launch.only_read = read - written if kernel.has_only_its_parameters else ()

    def watch_unwaited(self) -> None:
        """Tell the program which of its memory the device may still be using."""
        ranges = [(use.start, use.size, use.writes) for use in self.streams.uses]
        if ranges != self._watched:
            self._watched = ranges
            self.process.watch(ranges)

    @property
    def has_printed(self) -> bool:
        """Whether a kernel has printed something that is still to appear."""
        return any(self._printed)

    def flush_printed(self) -> None:
        """As on a GPU, what kernels print appears when the host waits for them."""
        text, self._printed = "".join(self._printed), []
        if text:
            self.process.print(text.encode())
