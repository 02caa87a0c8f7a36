"""The cards that "sim" can stand for, and the choice among them."""

from typing import NamedTuple

from opkit.core.errors import InvalidValueError, did_you_mean


class Multiprocessors(NamedTuple):
    """How many a card has, and what each holds at once."""

    number: int
    threads: int
    blocks: int
    shared_bytes: int
    reserved_bytes: int  # of that shared memory, which the system takes for each block

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """On each, by threads and shared memory. Registers may allow fewer."""
        return min(self.limits(threads, shared_bytes).values())

    def limits(self, threads: int, shared_bytes: int, registers: int = 0) -> dict[str, int]:
        """How many such blocks each resource has room for. `registers` are those of a thread."""
        unit = 128 if self.reserved_bytes else 256  # in which shared memory is handed out
        taken = -(-(shared_bytes + self.reserved_bytes) // unit) * unit
        warps = -(-threads // 32)
        limits = {"threads": self.threads // 32 // warps, "blocks": self.blocks}
        if taken:
            limits["shared memory"] = self.shared_bytes // taken
        if registers:  # a warp takes them 256 at a time, all from one quarter of the 65,536
            in_quarter = 16384 // (-(-registers * 32 // 256) * 256)
            limits["registers"] = 4 * in_quarter // warps
        return limits


class Card(NamedTuple):
    """A GPU that the simulator can stand for."""

    name: str
    architecture: int  # the compute capability: 75 is sm_75, where __CUDA_ARCH__ is 750

    @property
    def most_shared_bytes(self) -> int:
        """The shared memory that one block can have, if its kernel asks for more than 48 KiB."""
        each = MULTIPROCESSORS[self.architecture]
        return each.shared_bytes - each.reserved_bytes

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.architecture})"


# Oldest first, and one for each architecture.
CARDS = (
    Card("T4", 75),
    Card("A100", 80),
    Card("RTX 3090", 86),
    Card("L4", 89),
    Card("H100", 90),
    Card("B200", 100),
    Card("RTX 5090", 120),
)
MULTIPROCESSORS = {  # by architecture
    75: Multiprocessors(40, 1024, 16, 64 << 10, 0),
    80: Multiprocessors(108, 2048, 32, 164 << 10, 1024),
    86: Multiprocessors(82, 1536, 16, 100 << 10, 1024),
    89: Multiprocessors(58, 1536, 24, 100 << 10, 1024),
    90: Multiprocessors(132, 2048, 32, 228 << 10, 1024),
    100: Multiprocessors(148, 2048, 32, 228 << 10, 1024),
    120: Multiprocessors(170, 1536, 24, 100 << 10, 1024),
}
_BY_NAME = {name: card for card in CARDS for name in (card.name, f"sm_{card.architecture}")}
DEFAULT_CARD = _BY_NAME["A100"]

_simulated = DEFAULT_CARD


def get_simulated_card() -> Card:
    """The card that "sim" stands for. It is an A100 until another is set."""
    return _simulated


def set_simulated_card(card: str | Card) -> None:
    """Have "sim" stand for a card, such as "T4", or for an architecture, such as "sm_75".

    It holds for the whole process. "sim" then refuses the kernels that do not compile for it.
    """
    global _simulated
    _simulated = find_card(card)


def find_card(card: str | Card) -> Card:
    """The one with that name or architecture."""
    name = card.name if isinstance(card, Card) else card
    if not isinstance(name, str) or name not in _BY_NAME:
        raise InvalidValueError(
            f"the simulator has no card {name!r}.{did_you_mean(name, _BY_NAME)}\n"
            f"Give a name or an architecture out of {', '.join(map(str, CARDS))}."
        )
    return _BY_NAME[name]
