"""`%%cuda`: a notebook's cell of CUDA C++. `%load_ext opkit` adds it."""

import argparse
import functools
import re
import shlex
import sys
from pathlib import Path
from typing import NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from opkit.backends.cpu import cache
from opkit.backends.cuda import sources
from opkit.backends.cuda.kernel import Kernel
from opkit.backends.cuda.module import Module
from opkit.cli import cuda
from opkit.core.errors import OpkitError

_FILE = "cell.cu"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%cuda: {message}")


def register(shell: InteractiveShell) -> None:
    @functools.wraps(run_cell)
    def magic(line: str, cell: str) -> None:
        run_cell(line, cell, shell.user_ns)

    shell.magics_manager.register_function(magic, "cell", "cuda")


def run_cell(line: str, cell: str, names: dict[str, object]) -> None:
    """Run a cell that has a `main` on the simulator, with the options of `opkit cuda`.

    In a cell without one, each kernel becomes an `ok.cuda.Kernel` of the same name.
    """
    source = f"\n{cell}"  # so that its lines are numbered as the notebook numbers them
    if re.search(r"\b(int|auto|void)\s+main\s*\(", sources.code_only(source)):
        _run_program(_options(line), source)
        return
    if line.strip():
        raise UsageError("%%cuda: only a cell with a `main` takes options.")
    if not (kernels := sources.kernel_names(source)):
        raise UsageError("%%cuda: the cell has no `main` and no __global__ function.")
    module = Module(source)  # so that the cell's kernels share its variables
    for name in kernels:
        is_template = re.search(rf"\btemplate\s*<[^;{{}}]*\b{name}\s*\(", sources.code_only(source))
        names[name] = _Template(module, name) if is_template else module.kernel(name)


class _Template:
    """A template kernel. `scale["float", 4]` is the Kernel for `scale<float, 4>`."""

    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name = module, name

    def __getitem__(self, arguments: object) -> Kernel:
        listed = arguments if isinstance(arguments, tuple) else (arguments,)
        words = (str(each).lower() if isinstance(each, bool) else str(each) for each in listed)
        return self.module.kernel(f"{self.name}<{', '.join(words)}>")

    def __repr__(self) -> str:
        return f'<template kernel: give its arguments, as in {self.name}["float", 4]>'


def _options(line: str) -> argparse.Namespace:
    parser = _Parser(prog="%%cuda", allow_abbrev=False, add_help=False)
    parser.add_argument("files", type=Path, nargs="*")
    cuda.describe_options(parser)
    try:
        words = shlex.split(line.replace("\\", "\\\\") if sys.platform == "win32" else line)
    except ValueError as error:
        parser.error(str(error))
    end = words.index("--") if "--" in words else len(words)
    return parser.parse_args(words[:end], argparse.Namespace(passed_on=words[end + 1 :]))


def _run_program(options: argparse.Namespace, source: str) -> None:
    file = cache.writable("cells") / cache.digest(source.encode()) / _FILE
    cache.write(file, source.encode())
    options.files, options.I = [file, *options.files], [Path.cwd(), *options.I]
    try:
        status = cuda.run(options, relay=True)
    except OpkitError as error:  # opkit's own frames would only hide the message
        raise error.with_traceback(None) from None
    if status:
        print(f"The program ended with status {status}.", file=sys.stderr)
