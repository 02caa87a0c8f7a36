"""Small ONNX models for tests, and running any model in ONNX Runtime."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from opkit import graph


def parse(text, opset=13):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "my": 1]>\n{text}')


def one_node(op_type, inputs, opset, constants=(), outputs=1, **attributes):
    """A model of one node, and its inputs by name. `constants` follow the inputs."""
    feed = {f"x{place}": array for place, array in enumerate(inputs)}
    weights = [numpy_helper.from_array(array, f"c{i}") for i, array in enumerate(constants)]
    results = [f"y{place}" for place in range(outputs)]
    node = helper.make_node(op_type, [*feed, *(w.name for w in weights)], results, **attributes)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feed.items()
    ]
    outs = [onnx.ValueInfoProto(name=name) for name in results]
    body = helper.make_graph([node], "g", declared, outs, weights)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(body, opset_imports=opsets, ir_version=9), feed


def runtime_session(onnxruntime, model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_in_runtime(onnxruntime, model, feed):
    return runtime_session(onnxruntime, model).run(None, feed)


def named(model, **shapes):
    """A copy whose inputs have these shapes, as in `named(model, x0=("N", 3))`."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for info in model.graph.input:
        if info.name in shapes:
            kind = info.type.tensor_type.elem_type
            info.CopyFrom(helper.make_tensor_value_info(info.name, kind, shapes[info.name]))
    return model


def with_every_value_an_output(model):
    """A copy that shows every value, and declares no shape for any."""
    model = named(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del model.graph.output[:], model.graph.value_info[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model


def random_feed(model, sizes):
    """Floats are normal, and the other dtypes 0 or 1."""
    draw, feed = np.random.default_rng(0), {}
    weights = {initializer.name for initializer in model.graph.initializer}
    for info in (info for info in model.graph.input if info.name not in weights):
        kind = info.type.tensor_type
        shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in kind.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        data = draw.standard_normal(shape) if dtype.kind == "f" else draw.integers(0, 2, shape)
        feed[info.name] = np.asarray(data).astype(dtype)
    return feed


def assert_sound(report, sizes, arrays):
    """The report, as plain data, holds for a run at `sizes` that gave these arrays by name."""
    scope = dict(sizes)
    for condition in report["conditions"]:
        assert eval(condition["holds"], {}, scope), f"{condition} rules out {sizes}, which works"
    compound = []
    for name, array in arrays.items():
        dtype, dims = report["values"][name]["dtype"], report["values"][name]["shape"]
        assert dtype in (None, array.dtype.name), (name, dtype, array.dtype)
        assert dims is None or len(dims) == array.ndim, (name, dims, array.shape)
        for dim, length in zip(dims or (), array.shape, strict=False):
            if str(dim).isidentifier() and dim is not None:
                scope.setdefault(dim, length)  # a fresh symbol is whatever it first measures
            compound.append((name, dim, length))
    for name, dim, length in compound:
        code = compile(str(dim), name, "eval")
        if dim is not None and set(code.co_names) <= {*scope, "min", "max"}:
            assert eval(code, {}, scope) == length, f"{name}: {dim} is not {length} at {scope}"


def check_named(onnxruntime, model, sizes=(0, 1, 2, 5), feed=None, exact=False, values=True):
    """Infer once with names, then compare every value with ONNX Runtime at several sizes.

    `sizes` is the lengths to try in every combination, or a list of dicts by name. `feed(sizes)`
    gives inputs in place of random ones. `exact` also wants the conditions to fail wherever the
    runtime does, and `values` wants `graph.run` to give its results. Returns the report.
    """
    model = with_every_value_an_output(model)
    g, session = graph.from_onnx(model), runtime_session(onnxruntime, model)
    report = graph.infer(g)
    plain, symbols, ran = report.to_dict(), sorted(g.symbols()), 0
    if not isinstance(sizes[0], dict):
        rows = itertools.product(sizes, repeat=len(symbols))
        sizes = [dict(zip(symbols, row, strict=True)) for row in rows]
    for size in sizes:
        inputs = random_feed(model, size) | (feed(size) if feed else {})
        try:
            expected = session.run(None, inputs)
        except Exception as error:
            assert "ONNXRuntimeError" in str(error)
            allowed = all(eval(each["holds"], dict(size)) for each in plain["conditions"])
            assert not (exact and allowed), f"the conditions allow {size}, but: {error}"
            continue
        ran += 1
        names = [output.name for output in model.graph.output]
        assert_sound(plain, size, dict(zip(names, expected, strict=True)))
        for found, wanted in zip(graph.run(g, inputs), expected, strict=True) if values else ():
            np.testing.assert_allclose(found.numpy(), wanted, 1e-4, 1e-5, strict=True)
    assert ran, "the runtime refused every size"
    return report
