"""Rerun the checks in a folder of learners' notebooks, and write a table. It runs their code."""

import argparse
import csv
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from opkit.cli.numbers import seconds
from opkit.core.errors import InvalidValueError, why_not_written

if TYPE_CHECKING:
    from opkit.course.grading import Row

_COLUMNS = ("notebook", "solved", "out of", "right", "not right", "not tried", "problem")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="subfolders are searched too")
    parser.add_argument(
        "--out", type=Path, metavar="TABLE.csv", help="a new file for the table, which is CSV"
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=180.0,
        metavar="SECONDS",
        help="how long one notebook may run; 180 by default",
    )


def run(options: argparse.Namespace) -> int:
    from opkit.course import grading

    folder = options.folder.expanduser()
    files = list(grading.notebooks_in(folder))
    if not files:
        raise InvalidValueError(f"{folder} is not a folder with notebooks in it.")
    if options.out is None:
        _write(sys.stdout, folder, files, options.timeout)
        return 0
    try:  # Excel reads UTF-8 only after a byte order mark
        table = options.out.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="")
    except OSError as error:
        raise InvalidValueError(f"cannot write {options.out}: {why_not_written(error)}.") from None
    with table:
        _write(table, folder, files, options.timeout)
    print(f"Wrote a row for each of {len(files)} notebooks to {options.out}.")
    return 0


def _write(table: TextIO, folder: Path, files: list[Path], timeout: float) -> None:
    from opkit.course import grading

    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for file in files:
        writer.writerow(_cells(grading.grade(file, timeout), folder))
        table.flush()  # so that Ctrl-C keeps the rows so far


def _cells(row: "Row", folder: Path) -> list[object]:
    from opkit.course.exercises import SOLVED, UNSOLVED, WRONG

    names = [
        [key.name for key, status in row.statuses.items() if status == wanted]
        for wanted in (SOLVED, WRONG, UNSOLVED)
    ]
    # With "./" in front, a spreadsheet cannot take a file's name for a formula.
    path = f"./{row.file.relative_to(folder).as_posix()}"
    return [path, len(names[0]), len(row.statuses), *map(" ".join, names), row.problem]
