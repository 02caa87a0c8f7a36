"""Carrying a learner's answers and notes from an old notebook into today's lessons.

An answer goes by its exercise's name, and takes along the code that it needs. A note follows the
cell that it followed, or else goes to the end of the lesson. Each carried cell gets an id from its
text, so that carrying it a second time adds nothing.
"""

import ast
import functools
import re
import symtable
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

from opkit.course import notebooks
from opkit.course.cells import Cell, Notebook, checked_names, text_of
from opkit.course.exercises import SOLVED, Key

_NOTES = (
    "## Your notes from before the update\n\n"
    "The cells that these followed are no longer in the lesson. Code is kept in raw cells, which "
    "do not run. Each old notebook is in the folder `before-update`, as it was."
)


class _Names(NamedTuple):
    """The global names that a piece of code binds, and those that it needs from elsewhere."""

    binds: frozenset[str] = frozenset()
    needs: frozenset[str] = frozenset()


class _Piece(NamedTuple):
    """A whole cell of the learner's, or one statement of another cell."""

    cell: Cell
    names: _Names
    is_learners: bool


class _Old:
    """An old notebook, with what the learner wrote in it and where that has gone so far."""

    def __init__(self, notebook: Notebook, texts: set[str]) -> None:
        self.notebook = notebook
        edited = (cell for cell in notebook.cells if not notebook.is_unedited(cell))
        # Cells are dicts, and two may be equal, so these tables go by id().
        self.own = {id(c) for c in edited if text_of(c).strip() and text_of(c) not in texts}
        self.placed: dict[int, tuple[Notebook, Cell]] = {}

    def answers(self) -> dict[Key, list[Cell]]:
        found: dict[Key, list[Cell]] = {}
        for cell in self.notebook.code:
            for key in self.notebook.exercises_in(cell) if id(cell) in self.own else ():
                found.setdefault(key, []).append(cell)
        # A cell that only checks the untouched stub once more answers nothing.
        return {key: cells for key, cells in found.items() if not all(map(_only_checks, cells))}


def carry(sources: Sequence[Notebook], lessons: Mapping[int, Notebook]) -> set[Key]:
    """Add what the learner wrote in `sources` to `lessons`, and return what was answered.

    Of several answers to one exercise, a solved one prevails, and then that of the first source.
    """
    texts = {text_of(c) for each in lessons.values() for c in each.cells if each.is_unedited(c)}
    olds = [_Old(source, texts) for source in sources]
    solved = {(old, key) for old in olds for key, s in old.notebook.verdicts() if s == SOLVED}
    answers = {(old, key): cells for old in olds for key, cells in old.answers().items()}
    for old, key in sorted(answers, key=lambda pair: pair not in solved):
        _place_answer(old, key, answers[old, key], lessons[key.lesson])
    for old in olds:
        # Where an editor has replaced the ids, a note cannot be told from the old lesson's text.
        if any(map(old.notebook.is_unedited, old.notebook.cells)):
            _place_notes(old, lessons)
    return {key for _, key in answers}


def _only_checks(cell: Cell) -> bool:
    return bool(re.fullmatch(r"\s*\w+\.check\(\w+\)\s*", text_of(cell)))


def _place_answer(old: _Old, key: Key, answer: list[Cell], lesson: Notebook) -> None:
    """An answer replaces the stub, or else goes before the answer that is there and prevails."""
    code = [cell for cell in lesson.cells if cell["cell_type"] == "code"]
    checking = [cell for cell in code if key.name in checked_names(cell)]
    stub = next(filter(lesson.is_unedited, checking), None)
    there = stub or next((cell for cell in code if key in lesson.exercises_in(cell)), None)
    place = _index(lesson, there) if there else len(lesson.cells)
    before = {text_of(cell): cell for cell in lesson.cells[:place] if cell["cell_type"] == "code"}
    bound = {name for text in before for name in _names(text).binds}
    cells = _with_what_it_needs(old, answer, bound)
    if not any(key.name in checked_names(cell) for cell in answer):
        cells.append(_code_cell(f'lesson.check({key.name}, "{key.name}")'))
    carried = {id(cell): _carried(cell, key.name) for cell in cells if text_of(cell) not in before}
    _insert(lesson, place, list(carried.values()))
    lesson.cells[:] = [cell for cell in lesson.cells if cell is not stub]
    for cell in cells:
        if id(cell) in old.own:
            old.placed[id(cell)] = lesson, carried.get(id(cell)) or before[text_of(cell)]


def _with_what_it_needs(old: _Old, answer: list[Cell], bound: set[str]) -> list[Cell]:
    """The answer, with the code that defines the names which it reads, in the old order.

    The course's code is left out where the new lesson has `bound` the name already.
    """
    pieces = list(_pieces(old, answer))
    wanted = [n for n, piece in enumerate(pieces) if any(piece.cell is cell for cell in answer)]
    for reader in wanted:  # it grows
        # Cells can be run in any order, so a name may also come from further down.
        nearest_first = [*reversed(range(reader)), *range(reader + 1, len(pieces))]
        for name in sorted(pieces[reader].names.needs):
            maker = next((n for n in nearest_first if name in pieces[n].names.binds), None)
            if maker is None or maker in wanted:
                continue
            if pieces[maker].is_learners or name not in bound:
                wanted.append(maker)
    last = max(n for n in wanted if any(pieces[n].cell is cell for cell in answer))
    return [pieces[n].cell for n in sorted(wanted, key=lambda n: (n == last, n))]


def _pieces(old: _Old, answer: list[Cell]) -> Iterator[_Piece]:
    for cell in old.notebook.code:
        text = text_of(cell)
        names = _names(text)
        # The first cell opens the lesson by its old number, so it is never carried whole.
        is_own = id(cell) in old.own and "lesson" not in names.binds
        if is_own or any(cell is each for each in answer):
            yield _Piece(cell, names, True)
        elif text.startswith("%%"):
            yield _Piece(cell, names, False)
        else:
            yield from (_Piece(_code_cell(each), _names(each), False) for each in _statements(text))


def _parse(text: str) -> tuple[str, ast.Module]:
    """The cell as Python, with IPython's magics as calls. Work in progress counts as empty."""
    try:
        with warnings.catch_warnings(action="ignore"):
            python: str = TransformerManager().transform_cell(text)  # type: ignore[no-untyped-call]
            symtable.symtable(python, "cell", "exec")
            return python, ast.parse(python)
    except (SyntaxError, ValueError, RecursionError):
        return "", ast.parse("")


def _statements(text: str) -> Iterator[str]:
    python, tree = _parse(text)
    lines = python.split("\n")
    for node in tree.body:
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        yield "\n".join(lines[first - 1 : node.end_lineno])


@functools.lru_cache(maxsize=4096)
def _names(text: str) -> _Names:
    if text.startswith("%%cuda"):
        return _Names(frozenset(re.findall(r"__global__\s+void\s+(\w+)", text)))
    with warnings.catch_warnings(action="ignore"):
        tables = [symtable.symtable(_parse(text)[0], "cell", "exec")]
    binds = {s.get_name() for s in tables[0].get_symbols() if s.is_assigned() or s.is_imported()}
    reads = set()
    for table in tables:  # it grows
        tables += table.get_children()
        reads |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return _Names(frozenset(binds), frozenset(reads - binds))


def _place_notes(old: _Old, lessons: Mapping[int, Notebook]) -> None:
    notebook = old.notebook
    numbers = [key.lesson for cell in notebook.code for key in notebook.exercises_in(cell)]
    heirs = [
        lessons[n] for n in dict.fromkeys(numbers or [notebook.number or 0, 0]) if n in lessons
    ]
    kept = {text_of(cell): (lesson, cell) for lesson in heirs[::-1] for cell in lesson.cells}
    lesson, previous = heirs[0], None
    for cell in notebook.cells:
        if id(cell) in old.placed:
            lesson, previous = old.placed[id(cell)]
        elif id(cell) not in old.own:
            lesson, previous = kept.get(text_of(cell), (lesson, None))
        elif previous is None:
            heading = Cell(cell_type="markdown", source=_NOTES, metadata={})
            _insert(lesson, len(lesson.cells), [_carried(heading), _carried(_as_note(cell))])
        else:
            note = _carried(_as_note(cell))
            _insert(lesson, _index(lesson, previous) + 1, [note])
            previous = note


def _as_note(cell: Cell) -> Cell:
    """An experiment may use names that the lesson no longer has, and must not stop Run All."""
    if cell["cell_type"] != "code":
        return cell
    return {"cell_type": "raw", "source": cell["source"], "metadata": {}}


def _code_cell(text: str) -> Cell:
    return Cell(cell_type="code", source=text, metadata={}, outputs=[], execution_count=None)


def _carried(cell: Cell, exercise: str = "note") -> Cell:
    carried = cell.copy()
    carried["id"] = f"own-{exercise}-{notebooks.cell_id(text_of(cell), 1)}"
    return carried


def _insert(lesson: Notebook, place: int, cells: list[Cell]) -> None:
    present = {cell.get("id") for cell in lesson.cells}
    lesson.cells[place:place] = {c["id"]: c for c in cells if c["id"] not in present}.values()


def _index(lesson: Notebook, cell: Cell) -> int:
    return next(
        place
        for place, each in enumerate(lesson.cells)
        if each is cell or ("id" in cell and each.get("id") == cell["id"])
    )
