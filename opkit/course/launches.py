"""Checking an answer that launches CUDA kernels. It runs on the simulator, which counts."""

from collections import Counter
from typing import Any
from unittest import mock

import opkit as ok
from opkit.backends.cuda.kernel import Kernel
from opkit.backends.cuda.profile import Profile, Usage
from opkit.backends.faults import KernelFault, quote
from opkit.core.dtypes import Array
from opkit.core.errors import CompileError
from opkit.core.tensor import Tensor
from opkit.course.checking import Attempt
from opkit.kernels.cuda import launch

_SECTOR_BYTES = 32
_SECONDS_A_BLOCK = 2.0  # so that an endless loop is reported soon
_SPARE_SECTORS = 1.25  # times the least: room for the edges of tiles


def whole_numbers(attempt: Attempt, *shape: int) -> Tensor:
    """A float32 tensor on the simulator, of small whole numbers, which add alike in any order."""
    return ok.tensor(attempt.rng.integers(-99, 100, shape), "float32", device="sim")


class Launches:
    """Calls the answer, which should leave its result in `out`, and profiles what it launches.

    `race` is said in place of the simulator's remedy for one, where that would mislead.
    """

    def __init__(self, attempt: Attempt, out: Tensor, *arguments: Any, race: str = "") -> None:
        self.profiles: list[Profile] = []
        self._attempt, self._out = attempt, out
        self._sources: list[str] = []
        try:
            # The answer stays an ordinary function, which the learner can also call on a GPU.
            with mock.patch.object(Kernel, "launch", autospec=True, side_effect=self._launch):
                attempt.call(*arguments)
        except KernelFault as fault:
            report = str(fault)
            if race and fault.kind == "race":
                report = "\n".join([*report.splitlines()[:-1], race])
            attempt.fail(f"the simulator stopped the kernel.\n{report}")
        except CompileError as error:
            attempt.fail(f"the kernel does not compile.\n{error}")
        attempt.require(
            self.profiles or 0 in out.shape or 0 in arguments[0].shape, "it launches no kernel."
        )

    def _launch(self, kernel: Kernel, *arguments: Any, **options: Any) -> None:
        self._attempt.require(
            kernel not in launch.kernels.values(),
            "it calls an operator that runs one of opkit's kernels. Do all the work in your own.",
        )
        options.pop("device", None)
        options.setdefault("timeout", _SECONDS_A_BLOCK)
        self.profiles.append(kernel.profile(*arguments, **options))
        self._sources.append(kernel.source)

    def expect(self, wanted: Array, what: str = "out", note: str = "") -> None:
        """`out` must hold this array's values."""
        found = self._out.numpy()
        if ((found != found) & (wanted == wanted)).any():
            note = f"On the simulator, an element that no thread wrote reads as nan.\n{note}"
        self._attempt.expect(found, wanted, what, note=note)

    def require_shared_work(self, most: int) -> None:
        """No thread may touch more than `most` elements of any one array."""
        for profile in self.profiles:
            for array in profile.arrays:
                touched = {(t.block, t.thread, t.element) for t in profile.touches(array)}
                busiest = max(Counter(touch[:2] for touch in touched).values(), default=0)
                self._attempt.require(
                    busiest <= most,
                    f"the values are right, but one thread works through {busiest} elements of "
                    f"{array}.\nShare the work among more threads: {most} each at most.",
                )

    def usages(self, space: str, *accesses: str) -> list[tuple[Usage, str]]:
        """The profiles' rows of these kinds, each with its line of source, quoted."""
        return [
            (row, quote(source, row.line))
            for profile, source in zip(self.profiles, self._sources, strict=True)
            for row in profile.rows
            if row.space == space and row.access in accesses
        ]

    def count_global_atomics(self) -> int:
        """How many the threads make in all, on the lines whose atomics go to global memory only."""
        count = 0
        for profile in self.profiles:
            rows = [row for row in profile.rows if row.access == "atomic"]
            shared = {row.line for row in rows if row.space == "shared"}
            touches = (touch for array in profile.arrays for touch in profile.touches(array))
            count += sum(t.access == "atomic" and t.line not in shared for t in touches)
        return count

    def global_readers(self) -> list[tuple[int, int]]:
        """The block and the thread of every read of global memory."""
        return [
            (touch.block, touch.thread)
            for profile in self.profiles
            for array in {r.array.name for r in profile._record.regions if r.space == "global"}
            if array in profile.arrays
            for touch in profile.touches(array)
            if touch.access == "read"
        ]

    def moves_little(self, access: str, nbytes: int) -> bool:
        """Whether the "read"s or "write"s of global memory move little more than `nbytes`."""
        cost = sum(row.cost for row, _ in self.usages("global", access))
        return cost <= -(-nbytes // _SECTOR_BYTES) * _SPARE_SECTORS

    def require_few_sectors(self, access: str, nbytes: int, remedy: str) -> None:
        """The "read"s or "write"s of global memory must move little more than `nbytes`."""
        if not self.moves_little(access, nbytes):
            rows = self.usages("global", access)
            cost, least = sum(row.cost for row, _ in rows), -(-nbytes // _SECTOR_BYTES)
            _, line = max(rows, key=lambda pair: pair[0].cost)
            self._attempt.fail(
                f"the values are right, but its {access}s of global memory cost {cost} sectors, "
                f"where about {least} would do. The dearest line is\n{line}\n{remedy}"
            )

    def require_no_bank_conflicts(self) -> None:
        """Every read and write of shared memory must take the fewest turns that it can."""
        for row, line in self.usages("shared", "read", "write"):
            self._attempt.require(
                row.cost <= row.ideal,
                f"the values are right, but this {row.access} of shared memory has a "
                f"{round(row.cost / row.ideal, 2):g}-way bank conflict, "
                f"on average over the line.\n{line}\n"
                "Word w is in bank w % 32. Which words do the 32 lanes of one warp ask for?",
            )
