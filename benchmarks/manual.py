"""Writing a benchmark's results into docs/performance.md."""

import re
import sys
from pathlib import Path

import numpy as np

from opkit.backends.cpu import toolchain

DOCS = Path(__file__).parent.parent / "docs"
_VECTORS = ("avx512f", "AVX-512"), ("avx2", "AVX2")  # the widest first


def met(is_met):
    return "yes" if is_met else "**no**"


def at_least(work, target, *ratios):
    found = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    return [work, f"{target} or more", found, met(min(ratios) >= target)]


def at_most(work, target, *ratios):
    found = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    return [work, f"{target} or less", found, met(max(ratios) <= target)]


def setting(threads, compiler, peer):
    described = toolchain.processor()
    processor = described.splitlines()[0].rpartition(": ")[2]
    processor += next((f" ({name})" for flag, name in _VECTORS if flag in described.split()), "")
    return (
        f"Measured with {threads} threads on {processor}, with {compiler.name}, Python "
        f"{sys.version_info.major}.{sys.version_info.minor}, NumPy {np.__version__}\n"
        f"and {peer}."
    )


def write(sections):
    """Each section replaces what stands between the manual's two comments of that name."""
    page = DOCS / "performance.md"
    text = page.read_text(encoding="utf-8")
    for name, section in sections.items():
        marks = f"<!-- {name} -->\n", f"<!-- end of {name} -->"
        before, _, after = re.split("|".join(marks), text)
        text = f"{before}{marks[0]}{section}\n{marks[1]}{after}"
    page.write_text(text, encoding="utf-8")
