"""Blanking a file's host code, so that what is left compiles with none of the host's headers.

No compiler can do this, since host code cannot be parsed without its headers. So the text is cut
into declarations by its brackets. Those marked `__global__`, `__device__` or the like stay, with
whatever they name, and so on. Directives stay too, and everything keeps its line and column.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence

# What only host code says.
HOST_ONLY = re.compile(
    r"<< ?<|\bmain\s*\(|\b(?:cuda|cublas|cudnn|cufft|cusparse)(?!Texture|Surface)[A-Z]\w+"
    r"|\b(?:torch|at|c10|py|pybind11)\s*::|\bnamespace\s+(?:\w+\s*=\s*)?(?:torch|at|c10|pybind11)\b"
    r"|\b(?:PYBIND11|TORCH|C10|AT)_[A-Z]\w+|\b(?:cout|cerr|fprintf|throw)\b"
    r"|\bstd\s*::\s*(?:vector|string|map|chrono|\w*stream|\w*literals|\w+_ptr|mt19937)\b"
)
DEVICE_MARKS = {"__global__", "__device__", "__constant__", "__managed__", "__shared__"}
_NOT_CODE = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?\*/|\bR"([^\s(]*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|\b\d[\w']*"""
    r"|'(?:\\.|[^'\\\n])*'",
    re.DOTALL,
)
_DIRECTIVE = r"^[ \t]*\#(?:\\\n|[^\n])*"
_MARK = re.compile(rf"{_DIRECTIVE}|[][(){{}};]|\b(?:public|private|protected)\s*:", re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#\s*define\s+(\w+)((?:\\\n|[^\n])*)", re.MULTILINE)
_SCOPE = re.compile(r"\s*(?:(?:inline\s+)?namespace\b[\w\s:]*|extern\s*)")
_MACRO_CALL = re.compile(r"\s*[A-Z][A-Z\d_]*\s*\(\)")
_ATTRIBUTE = re.compile(r"\b(?:__\w+__|__declspec|alignas|decltype|noexcept|static_assert)\s*\(\)")
_NEXT = re.compile(r"\s*(.?)")
_WORD = re.compile(r"[A-Za-z_]\w*")


@dataclasses.dataclass(eq=False)
class _Declaration:
    file: int
    start: int
    end: int
    text: str  # without its member functions, which are declarations of their own
    outline: str  # without what is in brackets, or attributes
    owner: "_Declaration | None" = None

    @property
    def is_function(self) -> bool:
        head = self.outline.partition("{")[0]
        return bool(re.search(r"\boperator\b", head) or re.match(r"[^=]*\(", head))

    @property
    def names(self) -> set[str]:
        """What it declares. Empty if it can be used with no name, as an operator can."""
        if re.search(r"\boperator\b|\busing\s+namespace\b", self.outline):
            return set()
        if _MACRO_CALL.fullmatch(self.outline.rstrip("; \n")):
            return set()
        pointers = re.findall(r"^[^{=(]*\(\s*\*\s*(\w+)\s*[)[]", self.text)
        if self.is_function:
            return {*pointers, *re.findall(r"(\w+)\s*\(", self.outline)[:1]}
        outline = re.sub(r"=[^,;]*", "=", self.outline)
        names = re.findall(r"(\w+)\s*(?:final\s*)?(?:[=[,;{]|:(?!:))", outline)
        if re.search(r"\benum\b", outline):
            names += re.findall(r"[{,]\s*(\w+)", self.text)
        return set(names) - {"struct", "class", "union", "enum"}  # in `typedef struct {} Name`


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def code_only(text: str) -> str:
    """With blanks for comments, strings and characters."""
    return _NOT_CODE.sub(
        lambda found: found[0] if found[0][0].isdigit() else _blank(found[0]), text
    )


def _simplified(outline: str) -> str:
    outline = _ATTRIBUTE.sub(" ", outline)
    while (flat := re.sub(r"(?<!operator)<[^<>{};]*>", " ", outline)) != outline:
        outline = flat
    return outline


def _declarations(file: int, code: str, start: int, end: int) -> Iterator[_Declaration]:
    """Those between two places in `code`, looking into namespaces and `extern "C"`."""
    depth, outline, at = 0, "", start
    branches: list[int] = []  # the depth at each open #if, from which its #else starts again
    for found in _MARK.finditer(code, start, end):
        mark, is_last = found[0].strip(), False
        outline += code[at : found.start()] if depth == 0 else ""
        at = found.end()
        if mark[0] == "#":
            word = mark[1:].lstrip()
            if word.startswith("if"):
                branches.append(depth)
            elif branches and word.startswith("el"):
                depth = branches[-1]
            elif branches and word.startswith("endif"):
                branches.pop()
        elif depth == 0 and (mark[-1] in "}:" or (mark == "{" and _SCOPE.fullmatch(outline))):
            start, outline = at, ""
        elif mark in "([{":
            outline += mark * (depth == 0)
            depth += 1
        elif mark in ")]}" and depth:
            depth -= 1
            outline += mark * (depth == 0)
            is_last = depth == 0 and _ends_here(outline, code, at)
        elif depth == 0:
            outline, is_last = outline + mark, mark == ";"
        if is_last:
            text = re.sub(_DIRECTIVE, lambda m: _blank(m[0]), code[start:at], flags=re.MULTILINE)
            yield _Declaration(file, start, at, text, _simplified(outline))
            start, outline = at, ""


def _ends_here(outline: str, code: str, at: int) -> bool:
    """A function's body needs no semicolon after it, and nor does a macro on a line of its own."""
    gap = _NEXT.match(code, at)
    if gap is None or gap[1] in (";", ",", "{", ":"):
        return False
    if outline.endswith(")"):
        return bool(_MACRO_CALL.fullmatch(outline)) and "\n" in gap[0]
    return outline.endswith("}") and _Declaration(0, 0, 0, "", _simplified(outline)).is_function


def _with_members(whole: _Declaration, code: str) -> Iterator[_Declaration]:
    """A struct that a kernel takes may have functions for the host. Its layout must not change."""
    yield whole
    if whole.is_function or not re.search(r"\b(struct|class|union)\b[^=]*\{", whole.outline):
        return
    inside = whole.start + whole.text.find("{") + 1, whole.start + whole.text.rfind("}")
    for member in _declarations(whole.file, code, *inside):
        is_fixed = re.search(r"\b(virtual|override)\b|^[^(]*\(\s*\*", member.text)
        if member.is_function and not is_fixed and (member.names or "operator" in member.outline):
            start, end = member.start - whole.start, member.end - whole.start
            whole.text = whole.text[:start] + _blank(member.text) + whole.text[end:]
            member.owner = whole
            yield member


class _Macros:
    def __init__(self, codes: Iterable[str]) -> None:
        self.bodies: dict[str, str] = {}
        for name, body in (each for code in codes for each in _DEFINE.findall(code)):
            self.bodies[name] = f"{self.bodies.get(name, '')} {body}"

    def words(self, text: str) -> set[str]:
        """Those of the text, and of every macro that it may use."""
        words: set[str] = set()
        while new := set(_WORD.findall(text)) - words:
            words |= new
            text = " ".join(self.bodies.get(word, "") for word in new)
        return words

    def is_host_only(self, text: str) -> bool:
        bodies = (self.bodies.get(word, "") for word in self.words(text))
        return any(map(HOST_ONLY.search, (text, *bodies)))


def _host_only(unmarked: list[_Declaration], macros: _Macros) -> set[_Declaration]:
    """These go even if a kernel has their name, which is then a name for something else."""
    found = {
        each
        for each in unmarked
        if macros.is_host_only(each.text) or (each.owner and "__host__" in each.outline)
    }
    names = {name for each in found if each.is_function and not each.owner for name in each.names}
    callers = {each for each in unmarked if each.is_function and not each.owner} - found
    return found | {each for each in callers if names & set(re.findall(r"(\w+)\(", each.text))}


def without_host_code(texts: Sequence[str]) -> tuple[list[str], set[str]]:
    """A source and its headers with blanks for their host code, and the words of what is left."""
    codes = [code_only(text) for text in texts]
    macros = _Macros(codes)
    found = [
        each
        for file, code in enumerate(codes)
        for whole in _declarations(file, code, 0, len(code))
        for each in _with_members(whole, code)
    ]
    marked = {each for each in found if macros.words(each.outline) & DEVICE_MARKS}
    dropped = _host_only([each for each in found if each not in marked], macros)
    waiting = {each: set() if each in marked else each.names for each in found}
    kept: set[_Declaration] = set()
    used = {"begin", "end"}  # which a range-based `for` calls
    while new := [
        each
        for each, names in waiting.items()
        if each not in kept and each not in dropped and (not names or names & used)
        if each.owner is None or each.owner in kept
    ]:
        kept.update(new)
        used |= macros.words(" ".join(each.text for each in new))
    results = [list(text) for text in texts]
    for each in found:
        if each not in kept and (each.owner is None or each.owner in kept):
            _erase(results[each.file], codes[each.file], each.start, each.end)
    return ["".join(result) for result in results], used


def _erase(characters: list[str], code: str, start: int, end: int) -> None:
    """All but the directives. Comments go first, since one may begin in a directive's line."""
    text = "".join(characters[start:end])
    text = _NOT_CODE.sub(lambda found: _blank(found[0]) if found[0][0] == "/" else found[0], text)
    characters[start:end] = _blank(text)
    for found in re.compile(_DIRECTIVE, re.MULTILINE).finditer(code, start, end):
        characters[found.start() : found.end()] = text[found.start() - start : found.end() - start]
