"""What the lessons use: checked exercises, and a window on opkit's own source."""

from opkit.course.excerpts import source
from opkit.course.exercises import Lesson, Verdict, lesson
from opkit.course.overview import progress
from opkit.course.refusals import refused
from opkit.course.speed import best_time, measure_roofs

__all__ = [
    "Lesson",
    "Verdict",
    "best_time",
    "lesson",
    "measure_roofs",
    "progress",
    "refused",
    "source",
]
