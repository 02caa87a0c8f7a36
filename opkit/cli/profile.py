"""Show the time, the FLOPs and the bytes of each node and each kind of operator in a model."""

import argparse
import json
from pathlib import Path

from opkit.cli import models
from opkit.cli.numbers import positive
from opkit.core.errors import InvalidValueError


def describe(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    models.add_inputs(parser)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--compiled", action="store_true", help="time the compiled model's steps")
    kind.add_argument(
        "--counts",
        action="store_true",
        help="run nothing and read no weights: give FLOPs and bytes over the named lengths",
    )
    parser.add_argument(
        "--repeats", type=positive, default=5, metavar="N", help="runs to time (default: 5)"
    )
    parser.add_argument(
        "--top", type=positive, default=15, metavar="N", help="rows in a table (default: 15)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every row")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="save a trace that Perfetto opens"
    )


def run(options: argparse.Namespace) -> int:
    from opkit import graph
    from opkit.graph.inputs import complete_inputs
    from opkit.graph.ir.shapes import TensorShape

    if options.trace and options.counts:
        options.usage_error("--trace needs times, which --counts does not take")
    if options.trace and options.trace.is_file() and not _is_trace(options.trace):
        options.usage_error(f"{options.trace} is not a trace, so --trace will not write over it")
    model = models.load(options.model, options)
    inputs = None if options.counts else complete_inputs(model, models.input_arrays(options))
    subject = graph.compile(model) if options.compiled else model
    found = graph.profile(subject, inputs, repeats=options.repeats)
    shapes = [f"{name}: {TensorShape(x.shape, x.dtype)}" for name, x in (inputs or {}).items()]
    if shapes:
        found.notes.insert(0, f"for {', '.join(shapes)}")
    print(json.dumps(found.to_dict()) if options.json else found.summary(options.top))
    if options.trace:
        try:
            found.save_trace(options.trace)
        except OSError as error:
            raise InvalidValueError(f"cannot write {options.trace}: {error.strerror}.") from None
    return 0


def _is_trace(path: Path) -> bool:
    """A slip such as `--trace model.onnx` must not cost the user a file. An empty one may go."""
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == ".json" or file.read(14) in (b"", b'{"traceEvents"')
    except OSError:
        return False
