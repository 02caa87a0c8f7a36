"""Small ONNX models for tests, and running any model in ONNX Runtime."""

import onnx
from onnx import helper, numpy_helper, parser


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
    graph = helper.make_graph([node], "g", declared, outs, weights)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), feed


def run_in_runtime(onnxruntime, model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
