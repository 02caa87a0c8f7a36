"""Find the first node at which a model leaves another model, ONNX Runtime or PyTorch."""

import argparse
import json
from pathlib import Path

from opkit.cli import models
from opkit.core.errors import ArgumentError


def describe(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument(
        "reference",
        type=Path,
        nargs="?",
        metavar="REFERENCE",
        help="a model that is right; by default ONNX Runtime runs MODEL, or PyTorch a .pt2 file",
    )
    models.add_inputs(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--all", action="store_true", help="list every node that was checked")
    for flag, kind in (("--rtol", "a relative"), ("--atol", "an absolute")):
        about = f"{kind} tolerance, in place of what rounding explains"
        parser.add_argument(flag, type=float, help=about)
    parser.add_argument(
        "--save", type=Path, metavar="OUT.onnx", help="save the faulty node with its inputs"
    )


def run(options: argparse.Namespace) -> int:
    from opkit import graph
    from opkit.graph.dialects.torch_export.files import read_program
    from opkit.graph.onnx.files import is_same_file

    paths = [path for path in (options.model, options.reference) if path]
    if options.save and any(is_same_file(options.save, path) for path in paths):
        options.usage_error("--save would replace a model; choose another file")
    model = models.load(options.model, options)
    against: object = "onnxruntime"
    if options.reference:
        against = models.load(options.reference, options)
    elif options.model.suffix.lower() == ".pt2":
        against = read_program(options.model)
    arrays, rtol, atol = models.input_arrays(options), options.rtol, options.atol
    try:
        found = graph.compare(model, arrays, against=against, rtol=rtol, atol=atol)  # type: ignore[arg-type]
    except ArgumentError as error:
        options.usage_error(str(error))
    if options.json:
        print(json.dumps(found.to_dict()))
    else:
        print(f"{found.table()}\n\n{found.summary()}" if options.all else found)
    if options.save and found.first is not None:
        found.save(options.save)
    return int(found.first is not None)
