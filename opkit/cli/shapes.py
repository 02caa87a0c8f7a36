"""Infer and print the dtype and shape of every value in an ONNX model or an exported program."""

import argparse
import fnmatch
import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opkit.cli import models
from opkit.core.text import aligned, first_lines, printable

if TYPE_CHECKING:
    from opkit.graph import Graph, Node, Report, Value
    from opkit.graph.pte.importer import PteGraph

_WIDEST_NAME = 64
_MOST_LISTED = 10  # in each part of the summary
_MOST_ON_A_SCREEN = 50  # values. More would push the summary out of sight
_SEE_ALL = ", which --all lists"


def describe(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    models.add_inputs(parser)
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--summary", action="store_true", help="list no values")
    amount.add_argument("--all", action="store_true", help="leave nothing out, even in a terminal")
    parser.add_argument(
        "--match",
        action="append",
        default=[],
        metavar="TEXT",
        help="list the values with this in their name, their node's or their module's; "
        "* stands for anything; may be repeated",
    )
    parser.add_argument(
        "--op",
        action="append",
        default=[],
        metavar="NAME",
        help="list the values that this operator makes; may be repeated",
    )
    parser.add_argument(
        "--unknown", action="store_true", help="list the values that are not fully known"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--write", type=Path, metavar="OUT.onnx", help="save a copy that holds the shapes"
    )


def run(options: argparse.Namespace) -> int:
    from opkit import graph
    from opkit.graph.ir.modules import modules_of
    from opkit.graph.onnx import annotation
    from opkit.graph.pte.importer import PteGraph

    if options.write and options.model.suffix.lower() in (".pt2", ".pte"):
        options.usage_error("--write takes only an ONNX model")
    is_filtered = bool(options.match or options.op or options.unknown)
    if options.summary and is_filtered:
        options.usage_error("--summary lists no values, so there are none to filter")
    model = models.load(options.model, options)
    report = graph.infer(model)
    if options.write:
        resized = models.input_shapes(options)
        annotation.write_shapes(options.model, report.values, options.write, resized)
    modules = modules_of(model)
    values = [] if options.summary else _chosen(model, modules, report, options)
    if options.json:
        data = report.to_dict()
        data |= {"operators": model.operators} if isinstance(model, PteGraph) else {}
        print(json.dumps(data | {"values": {v.name: data["values"][v.name] for v in values}}))
        return 0
    lines = _summary(model, report, None if options.all else _MOST_LISTED)
    if is_filtered:
        lines += ["", f"{len(values):,} of {len(model.values):,} values match"]
    elif len(values) > _MOST_ON_A_SCREEN and sys.stdout.isatty() and not options.all:
        lines += ["", "List the values with --all, or some with --match, --op or --unknown."]
        values = []
    if values:
        lines += ["", *_table(values, modules if model._signature.modules else {})]
    if isinstance(model, PteGraph) and not is_filtered:
        lines += ["", *_program_lines(model)]
    print("\n".join(map(printable, lines)))
    return 0


def _chosen(
    model: "Graph", modules: Mapping["Node", str], report: "Report", options: argparse.Namespace
) -> list["Value"]:
    """The values that pass every kind of filter that is given."""
    from opkit.graph.ir.nodes import short_name

    # Names often hold brackets, so only * has a meaning.
    patterns = [f"*{text.replace('[', '[[]').replace('?', '[?]')}*" for text in options.match]
    operators = {name.lower() for name in options.op}

    def passes(value: "Value") -> bool:
        node = value.node
        names = value.name, node.name, modules[node]
        if patterns and not any(fnmatch.fnmatchcase(n, p) for n in names for p in patterns):
            return False
        full, _, _ = node.op_name.partition(".")
        kinds = node.op_name, full, short_name(node.op), node.op_name.rpartition(".")[2]
        if operators and operators.isdisjoint(map(str.lower, kinds)):
            return False
        return not options.unknown or bool(report.why(value.name))

    return list(filter(passes, model.values.values()))


def _summary(model: "Graph", report: "Report", most: int | None) -> list[str]:
    def ports(nodes: Sequence["Node"]) -> list[str]:
        rows = [(node.name, str(node.outputs[0].shape or "unknown")) for node in nodes]
        return aligned(rows, widest=_WIDEST_NAME)

    conditions = [(holds, f"for node {node!r}") for holds, node in report.conditions]
    lines = [report._count_line()]
    for title, rows in (
        ("inputs", ports(model.pulls)),
        ("outputs", ports(model.pushes)),
        ("conditions", aligned(conditions, widest=_WIDEST_NAME)),
        ("unknowns", _unknowns(report, most)),
    ):
        shown = rows if title == "unknowns" else first_lines(rows, most, _SEE_ALL)
        lines += [f"{title}:" if rows else f"{title}: none", *(f"  {row}" for row in shown)]
    if remarks := report._remark_lines(most):
        lines += ["remarks:", *(f"  {remark}" for remark in remarks)]
    return lines


def _unknowns(report: "Report", most: int | None) -> list[str]:
    """One line for each reason. No missing operator is left out."""
    nodes: dict[str, list[str]] = defaultdict(list)
    for node, why in report.unknowns:
        nodes[why].append(node)
    if most is None:
        return [f"node {node!r} is unknown: {why}" for node, why in report.unknowns]
    lines = {
        why: f"node {first!r} {f'and {len(others):,} more are' if others else 'is'} unknown: {why}"
        for why, (first, *others) in nodes.items()
    }
    missing = [lines.pop(why) for why in nodes if why in report._unsupported]
    return missing + first_lines([*lines.values()], most, _SEE_ALL)


def _table(values: Sequence["Value"], modules: Mapping["Node", str]) -> list[str]:
    """`modules` is empty where the names tell them already."""
    rows = [("value", "made by", "dtype and shape", "module")]
    rows += [
        (v.name, v.node.op_name, str(v.shape or "unknown"), modules.get(v.node, "")) for v in values
    ]
    return aligned(rows if modules else [row[:-1] for row in rows], widest=_WIDEST_NAME)


def _program_lines(program: "PteGraph") -> list[str]:
    lines = [
        f"methods: {', '.join(program.methods)}",
        f"planned memory: {program.plan.nbytes:,} bytes",
        "operators, with the kernel keys that a selective build would keep:",
    ]
    for name, keys in program.operators.items():
        lines += [f"  {name}", *(f"    {key}" for key in keys)]
    return lines if program.operators else [*lines, "  none"]
