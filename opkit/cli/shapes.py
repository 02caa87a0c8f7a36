"""Infer and print the dtype and shape of every value in an ONNX model or an exported program."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from opkit.cli import models
from opkit.core.display import printable

if TYPE_CHECKING:
    from opkit.graph import Graph, Report

_WIDEST_NAME = 48  # a longer one pushes only its own row to the right


def describe(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    models.add_inputs(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--write", type=Path, metavar="OUT.onnx", help="save a copy that holds the shapes"
    )


def run(options: argparse.Namespace) -> int:
    from opkit import graph
    from opkit.graph.onnx import annotation
    from opkit.graph.pte.importer import PteGraph

    if options.write and options.model.suffix.lower() in (".pt2", ".pte"):
        options.usage_error("--write takes only an ONNX model")
    model = models.load(options.model, options)
    report = graph.infer(model)
    if options.write:
        resized = models.input_shapes(options)
        annotation.write_shapes(options.model, report.values, options.write, resized)
    listed = {"operators": model.operators} if isinstance(model, PteGraph) else {}
    print(json.dumps(report.to_dict() | listed) if options.json else _table(model, report))
    if isinstance(model, PteGraph) and not options.json:
        print("", *map(printable, model._listing()), sep="\n")
    return 0


def _table(model: "Graph", report: "Report") -> str:
    rows = [("value", "made by", "dtype and shape")]
    rows += [(v.name, v.node.op_name, str(v.shape or "unknown")) for v in model.values.values()]
    names, ops = (min(max(len(row[i]) for row in rows), _WIDEST_NAME) for i in (0, 1))
    lines = [f"{name:{names}}  {op:{ops}}  {shape}" for name, op, shape in rows]
    return "\n".join(map(printable, [*lines, "", *report.summary().split("\n")]))
