"""What the commands that take a model share: its argument, `--input`, and loading both."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from opkit.core.errors import ArgumentError

if TYPE_CHECKING:
    from opkit.graph import Graph


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        type=Path,
        metavar="MODEL",
        help="an ONNX file, binary or text, a .pte file, or a .pt2 file that you trust",
    )
    parser.add_argument("--method", help='the method of a .pte file, if not "forward"')


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        type=_input,
        action="append",
        default=[],
        metavar="NAME=1,3,H,W",
        help="an input's lengths, as numbers or names, in place of the model's, or its elements "
        "as NAME=FILE.npy; may be repeated",
    )


def _input(text: str) -> tuple[str, list[int | str] | NDArray[np.generic]]:
    if text.lower().endswith(".npy") and "=" in text:
        name, _, path = text.partition("=")
        return name, _array(path)
    name, _, listed = text.rpartition("=")
    words = [word.strip() for word in listed.split(",")] if listed.strip() else []
    lengths = [int(word) if word.isdecimal() and len(word) < 19 else word for word in words]
    if not name or not all(isinstance(n, int) or n.isidentifier() for n in lengths):
        raise argparse.ArgumentTypeError(
            f"expected NAME=1,3,H,W (numbers or names) or NAME=FILE.npy, not {text!r}"
        )
    return name, lengths


def _array(path: str) -> NDArray[np.generic]:
    try:
        with Path(path).expanduser().open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, MemoryError) as error:
        raise argparse.ArgumentTypeError(f"{path} is no array from numpy.save: {error}") from None


def input_shapes(options: argparse.Namespace) -> dict[str, list[int | str]]:
    """The lengths of each input that `--input` names."""
    if len(dict(options.input)) < len(options.input):
        options.usage_error("--input names one input twice")
    return {name: x if isinstance(x, list) else list(x.shape) for name, x in options.input}


def input_arrays(options: argparse.Namespace) -> dict[str, NDArray[np.generic]]:
    return {name: given for name, given in options.input if isinstance(given, np.ndarray)}


def load(path: Path, options: argparse.Namespace) -> "Graph":
    """The model's graph, with the lengths that `--input` gives."""
    from opkit import graph
    from opkit.graph.dialects.torch_export.files import from_pt2

    if options.method and path == options.model and path.suffix.lower() != ".pte":
        options.usage_error("--method takes only a .pte file")
    readers: dict[str, Callable[[Path, dict[str, list[int | str]]], Graph]]
    readers = {".pt2": from_pt2, ".pte": partial(graph.from_pte, method=options.method)}
    read = readers.get(path.suffix.lower(), graph.from_onnx)
    try:
        return read(path, input_shapes(options))
    except ArgumentError as error:
        options.usage_error(str(error))
        raise
