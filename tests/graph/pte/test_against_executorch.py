"""Programs that ExecuTorch exports, against its own runtime and its own list of kernels."""

import copy
import functools
import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from optional_packages import oracle

import opkit as ok
from opkit import course, graph

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
EXAMPLE = Path(__file__).parents[3] / "examples/export_circle.py"


@pytest.fixture
def et(tmp_path):
    oracle("executorch", "install it as .ci/run does")
    return ExecuTorch(oracle("torch"), tmp_path / "model.pte")


class ExecuTorch:
    def __init__(self, torch, path):
        self.torch, self.path = torch, path
        self.exir = oracle("executorch.exir")
        self.load = oracle("executorch.extension.pybindings.portable_lib")._load_for_executorch
        self.randn = torch.randn
        torch.manual_seed(0)

    def module(self, function, **buffers):
        class Model(self.torch.nn.Module):
            def forward(self, *args):
                return function(self, *args)

        model = Model()
        for name, buffer in buffers.items():
            model.register_buffer(name, buffer)
        return model

    def dim(self, name, most):
        return self.torch.export.Dim(name, max=most)

    def traced(self, model, example, dynamic=None):
        if dynamic and type(model).__name__ == "Model":
            dynamic = (tuple(dynamic),)
        with self.torch.no_grad():
            return self.torch.export.export(model.eval(), example, dynamic_shapes=dynamic)

    def export(self, model, example, dynamic=None, *, edge=None, **options):
        config = self.exir.EdgeCompileConfig(_check_ir_validity=False, **edge or {})
        lowered = self.exir.to_edge(self.traced(model, example, dynamic), compile_config=config)
        program = lowered.to_executorch(self.exir.ExecutorchBackendConfig(**options))
        self.path.write_bytes(program.buffer)
        return program

    def check(self, model, calls, dynamic=None, **options):
        """Export on the first call's arguments, and then compare all the calls."""
        self.export(model, calls[0], dynamic, **options)
        return self.compare(calls)

    def compare(self, calls, data=None):
        g, runtime = graph.from_pte(self.path), self.load(str(self.path), data)
        compiled = graph.compile(g)
        for args in calls:
            wanted = [np.array(each) for each in runtime.forward(args) if each is not None]
            for found in (graph.run(g, named(args)), compiled(named(args))):
                for ours, theirs in zip(found, wanted, strict=True):
                    np.testing.assert_allclose(ours.numpy(), theirs, 1e-5, 1e-5, strict=True)
        listed = oracle("executorch.codegen.tools.gen_oplist")._get_kernel_metadata_for_model
        keys = {name: set(keys) for name, keys in listed(str(self.path)).items()}
        assert {name: set(keys) for name, keys in g.operators.items()} == keys
        assert_live_blocks_are_apart(g.plan)
        return g

    def rewrite(self, program, change):
        """Save a changed copy, with its constants inside the flatbuffer as old files have them."""
        changed = copy.deepcopy(program._emitter_output.program)
        change(changed.execution_plan[0])
        serialize = oracle("executorch.exir._serialize._program")._program_to_flatbuffer
        self.path.write_bytes(serialize(changed).data)


def named(args):
    return {f"input_{k}": x.numpy() if hasattr(x, "numpy") else x for k, x in enumerate(args)}


def assert_live_blocks_are_apart(plan):
    assert plan.peak <= plan.nbytes
    for step in range(len(plan.steps)):
        live = sorted((b.offset, b.nbytes) for b in plan.blocks if b.first <= step <= b.last)
        assert all(sum(below) <= above[0] for below, above in itertools.pairwise(live))


def mlp(et):
    nn = et.torch.nn
    return nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 4), nn.Softmax(-1))


def shapes(g):
    return [str(pull.attributes["shape"]) for pull in g.pulls]


def test_the_shipped_program_is_what_its_script_exports(et):
    et.path.write_bytes(runpy.run_path(str(EXAMPLE))["export"]())
    for method in ("forward", "smooth"):
        new, shipped = (graph.from_pte(f, method=method) for f in (et.path, course.pte_file()))
        facts = [(repr(g), repr(g.plan), g.operators, g.bounds, g.methods) for g in (new, shipped)]
        assert facts[0] == facts[1]
        for ours, theirs in zip(new.nodes, shipped.nodes, strict=True):
            if "value" in ours.attributes:
                weights = [node.attributes["value"].tensor.tolist() for node in (ours, theirs)]
                assert weights[0] == weights[1]
    x = et.randn(7, 2)
    (found,) = graph.run(graph.from_pte(course.pte_file()), named([x]))
    np.testing.assert_allclose(found.numpy(), et.load(str(et.path)).forward([x])[0], 1e-4, 1e-6)


def test_a_transformer_with_a_dynamic_sequence(et):
    layer = et.torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, activation="gelu")
    calls = [(et.randn(1, length, 8),) for length in (5, 9, 1)]
    g = et.check(layer, calls, [{1: et.dim("s", 9)}])
    assert shapes(g) == ["float32[1, input_0_1, 8]"]
    with pytest.raises(ok.ShapeError, match="input_0_1 <= 9"):
        graph.run(g, named([et.randn(1, 10, 8)]))


def test_a_cnn_with_static_views(et):
    nn = et.torch.nn
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 2)
    g = et.check(nn.Sequential(*layers), [(et.randn(2, 3, 8, 8),)])
    assert "aten::view" in {node.op_name for node in g.nodes}
    assert not any("view" in name for name in g.operators)


def test_channels_last_and_casts(et):
    last = et.torch.channels_last

    def forward(self, x, y):
        image = et.torch.conv2d(x, self.w).relu()
        return image, image.contiguous().view(-1).double(), y.clone(memory_format=last).half()

    model = et.module(forward, w=et.randn(4, 3, 2, 2).to(memory_format=last))
    g = et.check(model, [(et.randn(2, 3, 4, 5).to(memory_format=last), et.randn(2, 3, 4, 5))])
    assert "6;0,2,3,1" in g.operators["aten::convolution.out"][0]


def test_arithmetic_on_sizes_and_values_that_are_no_tensors(et):
    def forward(self, x, mask, factor):
        n, masked = x.shape[0], x * mask[:, None] * factor
        halves = masked.view(-1)[: n // 2 + 1], x.new_zeros(2 * n - 1, dtype=et.torch.int32)
        return *halves, *x.split(2, 1), x.sum(0), x.max(1)[1], x / (n / 4), n * 3, None, 7

    calls, n = [(et.randn(n, 4), et.randn(n), 1.5) for n in (3, 8, 2)], et.dim("n", 8)
    g = et.check(et.module(forward), calls, [{0: n}, {0: n}, None])
    assert shapes(g) == ["float32[input_0_0, 4]", "float32[input_0_0]"]
    with pytest.raises(ok.ArgumentError, match=r"export has fixed it at 1\.5"):
        graph.run(g, named([*calls[0][:2], 2.0]))


@pytest.mark.parametrize("variant", ["plain", "initialized", "in place"])
def test_a_kv_cache_is_state(et, variant):
    def forward(self, x, position):
        self.cache.index_put_((position,), x)
        self.count.add_(1)
        return (self.cache * x).sum(1) + self.count

    passes = oracle("executorch.exir.passes.init_mutable_pass")
    options = {
        "plain": {},
        "initialized": {
            "passes": [passes.InitializedMutableBufferPass(["cache", "count"])],
            "emit_mutable_buffer_names": True,
        },
        "in place": {"run_reinplace_pass": True},
    }[variant]
    model = et.module(forward, cache=et.randn(4, 3), count=et.torch.ones(1))
    g = et.check(model, [(et.randn(1, 3), et.torch.tensor([k])) for k in range(3)], **options)
    assert sorted(each.shape for each in g.state.values()) == [(1,), (4, 3)]
    if variant == "initialized":
        assert g.state["count"].item() == 4


def test_nested_branches_on_data_and_on_sizes(et):
    cond = et.torch.cond

    def forward(self, x):
        def by_sign(x):
            return cond(x.sum() > 0, lambda x: x + self.w, lambda x: x.sin(), (x,))

        return cond(x.shape[0] > 4, by_sign, lambda x: x.cos(), (x,)) * 2

    calls = [(et.randn(3, 2),), (et.randn(6, 2).abs(),), (-et.randn(5, 2).abs(),)]
    et.check(et.module(forward, w=et.randn(2)), calls, [{0: et.dim("n", 8)}])


def test_loops_of_a_fixed_length_are_unrolled_and_others_refused(et):
    mapped = oracle("functorch.experimental.control_flow").map
    scan = oracle("torch._higher_order_ops.scan").scan
    rows = et.module(lambda self, x, y: mapped(lambda row, y: (row + y).tanh(), x, y))
    both = et.module(lambda self, x, y: scan(lambda c, r: (c + r, c * r), y, rows(x, y)))
    calls = [(et.randn(4, 3), et.randn(3)) for _ in range(2)]
    assert not et.check(both, calls).state

    program = et.export(rows, calls[0], [{0: et.dim("n", 8)}, None])
    with pytest.raises(ok.UnsupportedError, match=r"instruction \d+ ends a loop over a dynamic"):
        graph.from_pte(et.path)

    def jump_to_itself(plan):
        jump = plan.chains[0].instructions[-2]
        jump.instr_args.destination_instruction = 0
        plan.chains[0].instructions = [jump]

    et.rewrite(program, jump_to_itself)
    with pytest.raises(ok.UnsupportedError, match="unrolls loops to at most 20,000 instructions"):
        graph.from_pte(et.path)


def test_linear_with_inline_constants_and_unplanned_inputs(et):
    planning = oracle("executorch.exir.passes").MemoryPlanningPass
    calls, edge = [(et.randn(2, 3, 8),)], {"preserve_ops": [et.torch.ops.aten.linear.default]}
    unplanned = planning(alloc_graph_input=False, alloc_graph_output=False)
    program = et.export(mlp(et), calls[0], edge=edge, memory_planning_pass=unplanned)
    g = et.compare(calls)
    assert "aten::linear.out" in g.operators
    et.rewrite(program, lambda plan: None)
    assert et.path.read_bytes()[8:12] != b"eh00"
    found = [graph.run(each, named(calls[0]))[0].tolist() for each in (g, graph.from_pte(et.path))]
    assert found[0] == found[1]


def test_weights_in_a_ptd_file(et):
    calls, folder = [(et.randn(2, 8),)], et.path.parent
    program = et.export(mlp(et), calls[0], external_constants=True)
    with pytest.raises(ok.GraphError, match=r"'\d\.\w+' are in a \.ptd file"):
        graph.run(graph.from_pte(et.path), named(calls[0]))
    program.write_tensor_data_to_file(str(folder))
    (data,) = folder.glob("*.ptd")
    wanted = graph.run(et.compare(calls, str(data)), named(calls[0]))[0].tolist()
    moved = data.rename(folder / "other.ptd")
    assert graph.run(graph.from_pte(et.path, data=moved), named(calls[0]))[0].tolist() == wanted
    moved.write_bytes(moved.read_bytes()[:-200])
    with pytest.raises(ok.GraphError, match=r"other\.ptd is damaged"):
        graph.from_pte(et.path, data=[moved])


def test_quantized_operators(et):
    oracle("executorch.exir.passes._quant_patterns_and_replacements")
    oracle("executorch.kernels.quantized")
    q, torch = et.torch.ops.quantized_decomposed, et.torch

    def forward(self, x, ids):
        whole = (0.02, 3, -128, 127, torch.int8)
        rows = (self.scales, self.zeros, 0, 0, 255, torch.uint8)
        tokens = (self.scales[:, None], self.zeros[:, None] // 8, -128, 127, torch.int8)
        a, b = q.quantize_per_tensor(x, *whole), q.quantize_per_channel(x, *rows)
        c = q.quantize_per_token(x, *tokens)
        back = q.dequantize_per_tensor(a, *whole), q.dequantize_per_channel(b, *rows)
        table = q.embedding_byte(a, self.groups, self.groups * 9, -128, 127, ids)
        return a, b, c, *back, q.dequantize_per_token(c, *tokens, torch.float32), table

    scales, zeros = torch.rand(3).double() / 20 + 0.01, torch.tensor([100, 128, 0])
    model = et.module(forward, scales=scales, zeros=zeros, groups=torch.rand(3, 2))
    et.check(model, [(et.randn(3, 40) * 2, torch.tensor([[2, 0], [1, 2]]))])


def test_methods_that_return_constants(et):
    lowered = et.exir.to_edge(
        {"encode": et.traced(mlp(et)[1], (et.randn(2),))}, constant_methods={"eps": 0.1}
    )
    et.path.write_bytes(lowered.to_executorch().buffer)
    with pytest.raises(ok.ArgumentError, match=r"no method 'forward'; it has \['encode', 'eps'\]"):
        graph.from_pte(et.path)
    assert graph.run(graph.from_pte(et.path, method="eps"), {})[0].item() == 0.1


def test_a_delegate_is_named(et):
    details = oracle("executorch.exir.backend.backend_details")

    class ToyBackend(details.BackendDetails):
        @staticmethod
        def preprocess(program, specs):
            return details.PreprocessResult(b"its own format")

    x, part = et.randn(2, 8), et.module(lambda self, x: (x.sin(), x.cos()))
    edge = et.exir.to_edge(et.traced(part, (x,))).exported_program()
    lowered = oracle("executorch.exir.backend.backend_api").to_backend("ToyBackend", edge, [])
    et.path.write_bytes(lowered.buffer())
    g = graph.from_pte(et.path)
    assert [len(node.outputs) for node in g.nodes if node.op == "delegate"] == [2]
    assert "delegate ToyBackend" in graph.infer(g).summary()
    for run in (functools.partial(graph.run, g), lambda inputs: graph.compile(g)(inputs)):
        with pytest.raises(ok.UnsupportedError, match=r"ToyBackend.*without a partitioner"):
            run(named([x]))
