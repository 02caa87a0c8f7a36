"""What a kernel takes of a real card, as NVIDIA's compiler reports it, and its occupancy."""

import dataclasses
import re

from opkit.backends.cuda import nvrtc
from opkit.backends.cuda.cards import MULTIPROCESSORS, Card
from opkit.core.errors import DeviceError, ErrorCode


@dataclasses.dataclass(frozen=True, repr=False)
class Resources:
    """A kernel as NVRTC compiles it for one card. Another version of NVRTC may give other figures.

    The occupancy is the theoretical one: a GPU may keep fewer warps resident, but never more.
    """

    name: str
    card: Card
    compiler: str
    threads: int  # in a block
    registers: int  # of a thread, as the next two are
    spilled_bytes: int  # that its code stores to local memory for lack of registers
    stack_bytes: int  # local memory, with the spills and the arrays that cannot be in registers
    shared_bytes: int  # of a block, static and dynamic
    ptx: str

    @property
    def limits(self) -> dict[str, int]:
        """How many blocks each resource of a multiprocessor has room for."""
        each = MULTIPROCESSORS[self.card.architecture]
        return each.limits(self.threads, self.shared_bytes, self.registers)

    @property
    def resident_blocks(self) -> int:
        """On one multiprocessor. With 0, the card would refuse the launch."""
        return min(self.limits.values())

    @property
    def limited_by(self) -> tuple[str, ...]:
        """Out of "threads", "blocks", "shared memory" and "registers"."""
        return tuple(name for name, room in self.limits.items() if room == self.resident_blocks)

    @property
    def occupancy(self) -> float:
        """The resident warps, as a fraction of the most that a multiprocessor holds."""
        warps = self.resident_blocks * -(-self.threads // 32)
        return 32 * warps / MULTIPROCESSORS[self.card.architecture].threads

    def __repr__(self) -> str:
        blocks, causes = self.resident_blocks, " and ".join(self.limited_by)
        occupancy = (
            f"{self.occupancy:.0%} in theory: {blocks} block{'s' * (blocks != 1)} of "
            f"{self.threads} threads on a multiprocessor, limited by {causes}"
            if blocks
            else f"none: a block of {self.threads} threads does not fit, for lack of {causes}"
        )
        return (
            f"{self.name} for {self.card}, compiled by {self.compiler}\n"
            f"registers      {self.registers} a thread\n"
            f"spills         {self.spilled_bytes:,} bytes a thread\n"
            f"local memory   {self.stack_bytes:,} bytes a thread\n"
            f"shared memory  {self.shared_bytes:,} bytes a block\n"
            f"occupancy      {occupancy}"
        )


def resources(source: str, name: str, card: Card, threads: int, dynamic_bytes: int) -> Resources:
    """Compile for `card`, which need not be in this machine."""
    try:
        compiler = "NVRTC {}.{}".format(*nvrtc.version())
    except DeviceError as error:
        message = str(error).replace("device 'cuda' needs", "a kernel's resources come from", 1)
        raise DeviceError(message, ErrorCode.NotFound) from None
    if card.architecture not in (known := nvrtc.architectures()):
        raise DeviceError(
            f"{compiler} cannot compile for {card}.\n"
            f"Name a card from sm_{min(known)} to sm_{max(known)}, or install a newer NVRTC.",
            ErrorCode.NotSupported,
        )
    _, symbol, log = nvrtc.compile_kernel(source, name, card.architecture)
    ptx = nvrtc.compile_kernel(source, name, card.architecture, ptx=True).code
    # The log has a part for each kernel, which also lists the functions that were not inlined.
    part = log.partition(f"entry function '{symbol}'")[2].partition("Compiling entry")[0]

    def figures(unit: str) -> list[int]:
        return [int(number) for number in re.findall(rf"(\d+) {unit}", part)]

    if not figures("registers"):
        raise DeviceError(f"{compiler} reported no registers for {name}.", ErrorCode.Internal)
    return Resources(
        name,
        card,
        compiler,
        threads,
        registers=figures("registers")[0],
        spilled_bytes=sum(figures("bytes spill stores")),
        stack_bytes=max(figures("bytes (?:stack frame|cumulative stack size)"), default=0),
        shared_bytes=sum(figures("bytes smem")) + dynamic_bytes,
        ptx=ptx.rstrip(b"\0").decode(errors="replace"),
    )
