"""Infer and print the dtype and shape of every value in an ONNX model or an exported program."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from opkit.core.errors import ArgumentError

if TYPE_CHECKING:
    from opkit.graph import Graph, Report

_WIDEST_NAME = 48  # a longer one pushes only its own row to the right


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        type=Path,
        metavar="MODEL",
        help="an ONNX file, binary or text, or a .pt2 file that you trust",
    )
    parser.add_argument(
        "--input",
        type=_input_shape,
        action="append",
        default=[],
        metavar="NAME=1,3,H,W",
        help="an input's lengths, as numbers or names, in place of the model's; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--write", type=Path, metavar="OUT.onnx", help="save a copy that holds the shapes"
    )


def _input_shape(text: str) -> tuple[str, list[int | str]]:
    name, _, listed = text.rpartition("=")
    words = [word.strip() for word in listed.split(",")] if listed.strip() else []
    lengths = [int(word) if word.isdecimal() and len(word) < 19 else word for word in words]
    if not name or not all(isinstance(n, int) or n.isidentifier() for n in lengths):
        raise argparse.ArgumentTypeError(f"expected NAME=1,3,H,W (numbers or names), not {text!r}")
    return name, lengths


def run(options: argparse.Namespace) -> int:
    from opkit import graph
    from opkit.graph.dialects.torch_export.files import from_pt2
    from opkit.graph.onnx import annotation

    if len(dict(options.input)) < len(options.input):
        options.usage_error("--input names one input twice")
    is_program = options.model.suffix.lower() == ".pt2"
    if is_program and options.write:
        options.usage_error("--write takes only an ONNX model")
    try:
        model = (from_pt2 if is_program else graph.from_onnx)(options.model, dict(options.input))
    except ArgumentError as error:
        options.usage_error(str(error))
    report = graph.infer(model)
    if options.write:
        resized = dict(options.input)
        annotation.write_shapes(options.model, report.values, options.write, resized)
    print(json.dumps(report.to_dict()) if options.json else _table(model, report))
    return 0


def _table(model: "Graph", report: "Report") -> str:
    rows = [("value", "made by", "dtype and shape")]
    rows += [(v.name, v.node.op_name, str(v.shape or "unknown")) for v in model.values.values()]
    names, ops = (min(max(len(row[i]) for row in rows), _WIDEST_NAME) for i in (0, 1))
    lines = [f"{name:{names}}  {op:{ops}}  {shape}" for name, op, shape in rows]
    return "\n".join(map(_printable, [*lines, "", *report.summary().split("\n")]))


def _printable(line: str) -> str:
    """A name in a model may hold anything, and a terminal would obey control characters."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)
