"""Progress through the whole course. The saved notebooks are the only record of it."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from opkit.core.errors import InvalidValueError
from opkit.course.exercises import SOLVED, UNSOLVED, WRONG, lesson, numbers

_VERDICT = re.compile(rf"^Exercise (\w+): ({SOLVED}|{WRONG}|{UNSOLVED})\.$", re.MULTILINE)


@dataclass(frozen=True, repr=False)
class Progress:
    """The status of every exercise, by lesson number and name."""

    statuses: dict[int, dict[str, str]]

    def __repr__(self) -> str:
        every = [status for found in self.statuses.values() for status in found.values()]
        parts = [lesson(number).summary(found) for number, found in self.statuses.items()]
        return "\n".join([*parts, f"In all: {every.count(SOLVED)} of {len(every)} solved"])


def progress(folder: str | os.PathLike[str] = ".") -> Progress:
    """Which exercises are solved, according to the notebooks as last saved in `folder`."""
    if not any(Path(folder).glob("[0-9][0-9]_*.ipynb")):
        raise InvalidValueError(
            f"{os.fspath(folder)!r} holds no lessons; name the folder that `opkit lab` made."
        )
    statuses = {}
    for number in numbers():
        saved: dict[str, str] = {}
        for file in sorted(Path(folder).glob(f"{number:02}_*.ipynb"), key=os.path.getmtime):
            saved |= dict(_VERDICT.findall(_output_text(file)))
        statuses[number] = {name: saved.get(name, UNSOLVED) for name in lesson(number).exercises}
    return Progress(statuses)


def _output_text(file: Path) -> str:
    try:
        cells = json.loads(file.read_bytes())["cells"]
        outputs = [output for cell in cells for output in cell.get("outputs", ())]
        texts = [out.get("text") or out.get("data", {}).get("text/plain", "") for out in outputs]
        return "\n".join(map("".join, texts))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidValueError(f"{file.name} is not a readable notebook: {error}") from None
