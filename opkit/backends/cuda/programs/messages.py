"""What opkit says about a program: faults of its host code, and notes."""

import re
import sys

from opkit.backends.cuda import sources
from opkit.backends.cuda.simulator.regions import Allocation
from opkit.backends.cuda.simulator.reports import FILE_MARK
from opkit.backends.faults import KernelFault, quote
from opkit.core.errors import OpkitError


def _source(site: str) -> tuple[str, int]:
    file, _, line = site.rpartition(":")
    return sources.file_text("", file), int(line or 0)


def host_fault(kind: str, site: str, story: str, *more: str) -> KernelFault:
    """In the form of a kernel's fault. `site` is "file:line"."""
    text, line = _source(site)
    where = f" at {sources.shown(site)}" * bool(site)
    rows = [f"{kind}{where}: {story}", *[quote(text, line)] * bool(site), *more]
    return KernelFault("\n".join(rows), kind, (line,) * bool(site))


def launched_at(fault: KernelFault, site: str, *more: str) -> KernelFault:
    """A kernel's fault, with the line of its launch."""
    text = str(fault).replace(f"line {FILE_MARK}", "").replace(FILE_MARK, "")
    fault.args = ("\n".join([text, f"The kernel was launched at {sources.shown(site)}.", *more]),)
    return fault


def only_a_stand_in(variable: Allocation) -> str:
    return (
        f"In host code, {variable.name} is only a stand-in for the {variable.maker} variable: use "
        "cudaMemcpyToSymbol, cudaMemcpyFromSymbol or cudaGetSymbolAddress."
    )


def refusal(error: OpkitError, file: str) -> OpkitError:
    """One of diagnostics.py's, in the words for a program. Its line is in `file`."""
    text = str(error).replace(" line ", f" {sources.shown(file)}:", 1)
    text = re.sub(r"call ok.cuda.set_simulated_card\((.*)\)", r"pass --card \1", text)
    error.args = (text.replace("this kernel on 'cuda'", "it on a GPU"),)
    return error


def allocation_name(site: str) -> str:
    """`d_x` for a line that says `cudaMalloc((void**)&d_x, size)`, and allocates nothing else."""
    pattern = r"\bcuda(?:Malloc|Host)\w*\s*(?:<[^>]*>)?\([^&,]*&[\s(]*(\w+(?:(?:\.|->)\w+)*)"
    text, line = _source(site)
    names: list[str] = re.findall(pattern, "".join(text.split("\n")[line - 1 : line]))
    return names[0] if len(names) == 1 else "memory"


class Notes:
    """Each goes to stderr, once."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self.faults: set[str] = set()  # the kind and the place of each that the program survived

    def survive(self, fault: KernelFault) -> None:
        heading = re.match(r".*?:\d+:|.*", str(fault))
        assert heading
        if heading[0] not in self.faults:
            self.faults.add(heading[0])
            self.say(str(fault))

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            print(f"opkit cuda: {text}", file=sys.stderr, flush=True)
