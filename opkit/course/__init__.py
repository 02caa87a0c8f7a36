"""What the lessons use: checked exercises, models, timers, and excerpts of opkit's own source."""

import importlib
from typing import TYPE_CHECKING

from opkit.backends.cpu.speed import best_time, measure_roofs
from opkit.course.excerpts import source
from opkit.course.exercises import refused
from opkit.course.networks import network, pte_file
from opkit.course.verdicts import Lesson, Verdict, lesson, progress

__all__ = [
    "Lesson",
    "Verdict",
    "best_time",
    "draw_banks",
    "draw_reuse",
    "draw_rounds",
    "draw_sectors",
    "lesson",
    "measure_roofs",
    "network",
    "progress",
    "pte_file",
    "refused",
    "source",
]

if TYPE_CHECKING:
    from opkit.course.reuse import draw_reuse
    from opkit.course.warps import draw_banks, draw_rounds, draw_sectors
else:  # the pictures need opkit.viz, which is slow to load

    def __getattr__(name: str) -> object:
        if name in __all__:
            module = "reuse" if name == "draw_reuse" else "warps"
            return getattr(importlib.import_module(f"opkit.course.{module}"), name)
        raise AttributeError(f"module 'opkit.course' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
