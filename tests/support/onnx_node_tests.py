"""ONNX's own node tests through `graph.run`. Run this file to count them by outcome.

With `--pin` it also writes each case's outcome to onnx_node_tests.json, which the tests hold to.
"""

import argparse
import json
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import opkit as ok
from opkit import graph

PASSED, REFUSED, RANDOM, WRONG = "passed", "refused", "random", "wrong"
PIN = Path(__file__).with_suffix(".json")


def collect():
    """ONNX makes its cases by running their scripts, which takes some seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case import node

        return node.collect_testcases(None)


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _draws(case):
    """Whether the expected values are one library's random numbers."""
    for node in case.model.graph.node:
        if node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            return True
        if node.op_type == "Dropout" and len(node.input) == 3:
            _, ratio, training = case.data_sets[0][0]
            return bool(ratio and training)
    return False


def _difference(found, wanted, case, random):
    """How a result misses the expected one, or "" if it does not."""
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return f"it is {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}"
    if wanted.dtype.kind in "biu":
        agrees = found == wanted
    else:
        # As ONNX's own runner does, which allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
        agrees = np.isclose(found.astype(float), wanted.astype(float), rtol, case.atol, True)
    return "" if random or agrees.all() else f"it has {found[~agrees]} for {wanted[~agrees]}"


def _pairs(results, outputs):
    """Each tensor with the expected one. A sequence must have as many as expected."""
    for found, wanted in zip(results, outputs, strict=True):
        assert isinstance(found, list) == isinstance(wanted, list)
        yield from zip(found, wanted, strict=True) if isinstance(found, list) else [(found, wanted)]


def outcome(case):
    """One of the four, and why it was refused or wrong. Any other error is raised."""
    names, random = [info.name for info in case.model.graph.input], _draws(case)
    for inputs, outputs in case.data_sets:
        feed = dict(zip(names, map(_array, inputs), strict=True))
        try:
            results = graph.run(graph.from_onnx(case.model), feed)
        except ok.UnsupportedError as error:
            return REFUSED, str(error)
        for found, wanted in _pairs(results, outputs):
            if why := _difference(found.numpy(), np.asarray(_array(wanted)), case, random):
                return WRONG, why
    return RANDOM if random else PASSED, ""


def pin_of(cases, outcomes):
    """The version of onnx, its newest opset, and the names of its cases by outcome."""
    names = {
        kind: sorted(case.name for case in cases if outcomes[case.name][0] == kind)
        for kind in (WRONG, RANDOM, REFUSED, PASSED)
    }
    return {"onnx": onnx.__version__, "opset": onnx.defs.onnx_opset_version(), "cases": names}


def departures(pinned, found, opsets):
    """A line for each case whose outcome is not the pinned one. `opsets` has each case's own.

    A later version of onnx has other cases. There, one may be gone or pass at last, and one that is
    new, or has moved to a newer opset, may be refused. None may turn wrong.
    """
    before, now = (
        {name: kind for kind, names in pin["cases"].items() for name in names}
        for pin in (pinned, found)
    )
    lines = []
    for name in sorted(before.keys() | now.keys()):
        old, new = before.get(name, "absent"), now.get(name, "absent")
        is_new = old == "absent" or opsets.get(name, 0) > pinned["opset"]
        is_harmless = new in ("absent", PASSED) or (is_new and new != WRONG)
        if old != new and (pinned["onnx"] == found["onnx"] or not is_harmless):
            lines.append(f"{name} was {old}, and is {new}")
    return lines


def check_inference(case):
    """Whatever inference says of an output must be true of the expected one."""
    g = graph.from_onnx(case.model)
    graph.infer(g)
    for push, wanted in zip(g.pushes, map(_array, case.data_sets[0][1]), strict=True):
        shape = push.outputs[0].shape
        if shape is not None and isinstance(wanted, list):
            _check_dims(shape.dims, (len(wanted),))
            for item in wanted:
                assert shape.dtype == item.dtype
                _check_dims(shape.common, item.shape)
        elif shape is not None and shape.dims is not None:
            assert shape.dtype == wanted.dtype
            _check_dims(shape.dims, wanted.shape)


def _check_dims(dims, lengths):
    for dim, length in zip(lengths if dims is None else dims, lengths, strict=True):
        assert not isinstance(dim, int) or dim == length, (dims, lengths)


def _with_named_lengths(case):
    """The model with a name for each length of its float inputs, and its other inputs constant."""
    model, feed = onnx.ModelProto(), {}
    model.CopyFrom(case.model)
    for info, value in list(zip(model.graph.input, case.data_sets[0][0], strict=True)):
        array = _array(value)
        if isinstance(array, list) or array.dtype.name[-4:] in ("int4", "int2"):
            feed[info.name] = array
        elif np.ndim(array) and (not feed or np.ndim(array) > 1):
            feed[info.name] = array
            for dim in info.type.tensor_type.shape.dim:
                dim.dim_param = f"n{dim.dim_value}"
        else:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
            model.graph.input.remove(info)
    return graph.from_onnx(model), feed


def check_compiled(case):
    """With named lengths, the compiled model gives what `run` does, at its size and at others."""
    g, feed = _with_named_lengths(case)
    compiled = graph.compile(g)
    for grow in (0, 2, 1):
        grown = {
            name: x
            if isinstance(x, list)
            else np.pad(x, [(0, grow * (n > 1)) for n in x.shape], "wrap")
            for name, x in feed.items()
        }
        outcomes = []
        for call in (compiled, lambda feed: graph.run(g, feed)):
            ok.manual_seed(0)
            try:
                outcomes.append([each.numpy() for each, _ in _pairs(*[call(grown)] * 2)])
            except ok.OpkitError as error:
                outcomes.append(type(error))
        found, wanted = outcomes
        if not (isinstance(found, list) and isinstance(wanted, list)):
            assert found == wanted
            continue
        for ours, theirs in zip(found, wanted, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            tolerance = 1e-2 if ours.dtype.itemsize == 2 else 1e-5
            np.testing.assert_allclose(
                ours.astype(float), theirs.astype(float), tolerance, tolerance
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pin", action="store_true")
    options, cases = parser.parse_args(), collect()
    outcomes = {case.name: outcome(case) for case in cases}
    print(dict(Counter(kind for kind, _ in outcomes.values())))
    if options.pin:
        PIN.write_text(json.dumps(pin_of(cases, outcomes), indent=1) + "\n", encoding="utf-8")
