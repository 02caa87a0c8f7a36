"""Symbolic shape inference beside its peers: how many values each resolves, and how fast.

    python benchmarks/shapes.py            # needs the `oracle` extra, and downloads two models
    python benchmarks/shapes.py --scaling  # opkit alone, on graphs of up to 100,000 nodes

A value is a node's output other than the graph's own. It is resolved when every dimension is a
number or an expression over the inputs' symbols alone. Stored shapes are stripped first.

Times are CPU times: of inference alone, and with the conversion of a ModelProto to the tool's form.
Each is taken in a new process, after a tiny model has made the tool load its code, so that no
cache has seen the model. It is the best of several processes.
"""

import argparse
import contextlib
import io
import keyword
import multiprocessing
import re
import tempfile
import time

import onnx
from onnx import helper, parser

from opkit import graph
from opkit.course.networks import network_files

DOWNLOADS = {
    "MiniLM": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "Piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
FUNCTIONS = {"min", "max", "Min", "Max", "floor", "ceiling", "Mod", *keyword.kwlist}
TINY = '<ir_version: 9, opset_import: ["": 13]> g (float[N] x) => (float[M] y) { y = Add(x, x) }'


def path_of(name):
    if name not in DOWNLOADS:
        return str(network_files()["squeezenet"])
    from huggingface_hub import hf_hub_download

    return hf_hub_download(*DOWNLOADS[name])


def stripped(path):
    model = onnx.load(path)
    del model.graph.value_info[:]
    for info in model.graph.output:
        info.type.tensor_type.ClearField("shape")
    for info in model.graph.input:
        if info.name == "data_0":
            info.CopyFrom(helper.make_tensor_value_info(info.name, 1, ["N", 3, "H", "W"]))
    return model


def stored_dims(infos):
    return {
        info.name: [
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
            for dim in info.type.tensor_type.shape.dim
        ]
        for info in infos
        if info.type.tensor_type.HasField("shape")
    }


# Each infers, and returns a function that reads out the dimensions by value, which is not timed.
def by_onnx(model):
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    return lambda: stored_dims(inferred.graph.value_info)


def by_runtime(model):
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

    # When it fails, it leaves a model in the working directory.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        inferred = SymbolicShapeInference.infer_shapes(model, auto_merge=True)
    return lambda: stored_dims(inferred.graph.value_info)


def by_onnx_shape_inference(converted):
    import onnx_ir
    from onnx_shape_inference import infer_symbolic_shapes

    inferred = infer_symbolic_shapes(converted)
    return lambda: stored_dims(onnx_ir.to_proto(inferred).graph.value_info)


def by_opkit(converted):
    report = graph.infer(converted)
    return lambda: {name: value["shape"] for name, value in report.to_dict()["values"].items()}


def to_onnx_ir(model):
    import onnx_ir

    return onnx_ir.from_proto(model)


TOOLS = {  # how each converts a model, and how it infers
    "onnx": (lambda model: model, by_onnx),
    "ONNX Runtime's tool": (lambda model: model, by_runtime),
    "onnx-shape-inference": (to_onnx_ir, by_onnx_shape_inference),
    "opkit": (graph.from_onnx, by_opkit),
}


def values_of(model):
    outputs = {info.name for info in model.graph.output}
    return [name for node in model.graph.node for name in node.output if name not in outputs]


def measured(tool, path):
    model = stripped(path)
    names = {dim for dims in stored_dims(model.graph.input).values() for dim in dims} | FUNCTIONS
    values, (convert, infer) = values_of(model), TOOLS[tool]
    with contextlib.redirect_stderr(io.StringIO()):
        infer(convert(parser.parse_model(TINY)))
        start = time.process_time()
        try:
            converted = convert(model)
            middle = time.process_time()
            read = infer(converted)
        except Exception:
            return None
        end = time.process_time()
    dims = read()
    ranked = [dims[name] for name in values if dims.get(name) is not None]
    resolved = sum(
        all(d is not None and set(re.findall(r"[A-Za-z_]\w*", str(d))) <= names for d in shape)
        for shape in ranked
    )
    return end - middle, end - start, resolved, len(ranked)


def compare(repeats):
    print("Each cell: values resolved (values with a rank), seconds (with conversion).\n")
    print(f"| Model | Values | {' | '.join(TOOLS)} |\n{'|---' * (len(TOOLS) + 2)}|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in ("MiniLM", "SqueezeNet", "Piper"):
            path, cells = path_of(name), []
            for tool in TOOLS:
                runs = [pool.apply(measured, (tool, path)) for _ in range(repeats)]
                cells.append(
                    "raises"
                    if None in runs
                    else "{2:,} ({3:,}), {0:.3f} ({1:.3f})".format(*min(runs))
                )
            print(
                f"| {name} | {len(values_of(stripped(path))):,} | {' | '.join(cells)} |", flush=True
            )


def chain(count, grows):
    """Blocks of five nodes. If it `grows`, no two blocks have the same shapes."""
    nodes = []
    for block in range(count // 5):
        x, (s, f, r, p, y) = f"y{block}", (f"{letter}{block + 1}" for letter in "sfrpy")
        nodes += [
            helper.make_node("Shape", [x], [s]),
            helper.make_node("Flatten", [x], [f], axis=0),
            helper.make_node("Reshape", [f, s], [r], allowzero=1),
            helper.make_node("Add", [r, x], [p]),
            helper.make_node("Concat", [p, "y0"] if grows else [p], [y], axis=1),
        ]
    first = helper.make_tensor_value_info("y0", 1, ["N", "S"])
    body = helper.make_graph(nodes, "chain", [first], [onnx.ValueInfoProto(name=y)])
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 19)])


def scaling():
    print("| Nodes | Repeated shapes, us a node | All shapes new, us a node |\n|---|---|---|")
    graph.infer(graph.from_onnx(chain(5, grows=True)))
    for count in (1_000, 10_000, 100_000):
        cells = []
        for grows in (False, True):
            g = graph.from_onnx(chain(count, grows))
            start = time.process_time()
            graph.infer(g)
            cells.append(f"{(time.process_time() - start) / count * 1e6:.0f}")
        print(f"| {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    options.add_argument("--scaling", action="store_true")
    options.add_argument("--repeats", type=int, default=3)
    given = options.parse_args()
    scaling() if given.scaling else compare(given.repeats)
