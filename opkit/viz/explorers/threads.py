"""The explorer of threads: a launch on the simulator, one access at a time."""

import math
from typing import Any

from opkit.backends.cuda.kernel import Kernel, Size
from opkit.backends.cuda.profile import Profile, rehearse
from opkit.core.errors import OpkitError
from opkit.viz.explorers.controls import Slider, Text, numbers_in, typed
from opkit.viz.explorers.explorer import Scene
from opkit.viz.explorers.moments import Moment
from opkit.viz.explorers.steps import steps_of
from opkit.viz.picture import Picture


class Threads(Scene):
    """A launch that has been profiled. It opens at its first step, or at its fault."""

    def __init__(self, profile: Profile, /) -> None:
        self.controls = {
            "block_number": Slider("in block", 0, high=0),
            "thread": Slider("follow thread", 0, beside=True, high=0),
            "step": Slider("step", 1, low=1, high=1, has_buttons=True),
        }
        self._open(profile)

    def changed(self, name: str) -> None:
        if name == "block_number":
            self._enter_block()

    def draw(self) -> Picture:
        where = self["block_number"], self["step"], self["thread"]
        return Moment(self.profile, self.steps, self.has_all_steps, *where).picture()

    def _open(self, profile: Profile) -> None:
        self.profile, record = profile, profile._record
        recorded = record.blocks if profile.is_complete else record.touches["block"][-1] + 1
        self._slider("block_number").reach(int(recorded) - 1)
        self._slider("thread").reach(math.prod(profile.block) - 1)
        if record.fault:
            last = self._slider("block_number").high
            self.controls["block_number"].value = min(_faulty_block(profile), last)
        self._enter_block()
        if record.fault:
            self.controls["step"].value = self._slider("step").high

    def _enter_block(self) -> None:
        self.steps, self.has_all_steps = steps_of(self.profile._record, self["block_number"])
        self._slider("step").reach(len(self.steps))

    def _slider(self, name: str) -> Any:
        return self.controls[name]


class Launching(Threads):
    """A kernel and its arguments, so the grid and the block can change too."""

    def __init__(
        self,
        kernel: Kernel,
        /,
        grid: Size,
        block: Size,
        *arguments: Any,
        shared_bytes: int = 0,
        timeout: float = 10.0,
    ) -> None:
        self.kernel, self.rest = kernel, (arguments, shared_bytes, timeout)
        self.problem: OpkitError | None = None
        super().__init__(rehearse(kernel, grid, block, *self.rest))
        sizes = {
            "grid": Text("grid", _typed(self.profile.grid)),
            "block": Text("block", _typed(self.profile.block), beside=True),
        }
        self.controls = sizes | self.controls

    def changed(self, name: str) -> None:
        if name not in ("grid", "block"):
            super().changed(name)
            return
        try:
            grid, block = numbers_in(self.controls["grid"]), numbers_in(self.controls["block"])
            self._open(rehearse(self.kernel, grid, block, *self.rest))
            self.problem = None
        except OpkitError as error:
            self.problem = error

    def draw(self) -> Picture:
        if self.problem is not None:
            raise self.problem
        return super().draw()


def _faulty_block(profile: Profile) -> int:
    """A read of unwritten memory is reported late, so it need not be the last one that ran."""
    threads = getattr(profile._record.fault, "threads", ())
    if not threads:
        return profile._record.blocks
    (x, y, z), (width, height, _) = threads[0].block, profile.grid
    return int(x + width * (y + height * z))


def _typed(size: tuple[int, ...]) -> str:
    return typed(size[: 3 if size[2] != 1 else 2 if size[1] != 1 else 1])
