"""Folding batch norm, fusing convolutions, and choosing the layout."""

import numpy as np
import pytest
from onnx_models import run_in_runtime

import opkit as ok
from opkit import graph
from opkit.course.networks import network
from opkit.graph import passes

aten = ok.ops.aten


def noise(*shape, seed=0):
    return ok.from_numpy(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def conv(x, filters=8, size=3, groups=1, seed=0):
    weight = noise(filters, x.shape[1] // groups, *[size] * (x.ndim - 2), seed=seed) / 8
    return aten.convolution(x, weight, noise(filters), [1], [size // 2], [1], False, [0], groups)


def lowered(model, x):
    return passes.fold_constants(passes.lower(graph.capture(model, {"x": x})))


def calls(g):
    g = passes.remove_dead_nodes(passes.fold_constants(g))
    return [node.op_name.split("::")[1] for node in g.nodes if "::" in node.op_name]


def assert_alike(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        assert a.descriptor == b.descriptor
        scale = np.abs(np.nan_to_num(b.numpy(), posinf=0, neginf=0)).max()
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=0, atol=1e-5 * scale)


def after(rewrites, model, x):
    """The calls that are left. The results must be as before."""
    g = new = lowered(model, x)
    for rewrite in rewrites:
        new = rewrite(new)
    assert_alike(graph.run(new, {"x": x}), graph.run(g, {"x": x}))
    return calls(new)


def test_batch_norm_and_the_arithmetic_after_it_fold_into_the_weights():
    def model(x):
        *given, variance = (noise(8, seed=seed) for seed in range(4))
        y = aten._native_batch_norm_legit_no_training(conv(x), *given, variance.exp(), 0.1, 1e-5)[0]
        return (noise(8, 1, 1) * y - noise(1, 8, 1, 1)) / 3 + 2

    assert after([passes.fold_batch_norm], model, noise(2, 4, 5, 8)) == ["convolution"]


def test_a_scale_folds_into_a_transposed_convolution_with_groups():
    def model(x):
        y = aten.convolution(x, noise(4, 3, 5), None, [2], [1], [1], True, [1], 2)
        return y * noise(6, 1) + noise(6, 1, seed=1)

    assert after([passes.fold_batch_norm], model, noise(2, 4, 7)) == ["convolution"]


@pytest.mark.parametrize(
    "step",
    [
        lambda y: y * noise(8),  # along the width, which is as long as the channels
        lambda y: y * noise(2, 8, 1, 1),
        lambda y: y * float("inf"),
        lambda y: y / ok.zeros(8, 1, 1),
        lambda y: noise(8, 1, 1) - y,
        lambda y: aten.add(y, noise(8, 1, 1), alpha=2),
        lambda y: y * noise(8, 1, 1).to("float64"),
        lambda y: y * noise(1, 1, 8, 1, 1),
        lambda y: y * y,
        lambda y: (y * 2, y),
    ],
)
def test_what_is_no_scale_of_each_channel_stays(step):
    assert len(after([passes.fold_batch_norm], lambda x: step(conv(x)), noise(2, 4, 5, 8))) == 2


def block(x):
    y = conv(x).relu()
    return (conv(y, seed=1) + conv(y, size=1)).relu()


def test_fusion_takes_the_residual_and_the_activation_and_keeps_the_strides():
    x = noise(1, 4, 6, 7)
    assert after([passes.fuse_convolution], block, x) == ["convolution", "reorder"] * 3
    both = [passes.fuse_convolution, passes.choose_layout]
    assert after(both, block, x) == ["convolution"] * 3 + ["reorder"]


def shuffle(x):
    n, c, *rest = x.shape
    return x.reshape(n, 2, c // 2, *rest).transpose(1, 2).reshape(x.shape)


def test_only_a_shuffle_and_the_output_are_copied():
    def model(x):
        y = aten.max_pool2d(conv(x, 16), [2, 2])
        y = aten.cat([y * y.sigmoid(), aten.avg_pool2d(y, [3, 3], [1, 1], [1, 1])], 1)
        return conv(conv(shuffle(y), 32, groups=32)[:, 4:])

    with ok.kernel_library("optimized"):
        inputs = {"x": noise(2, 4, 8, 10)}
        program = graph.compile(graph.capture(model, inputs)).program(inputs)
    assert program.plan.steps.count("fused::reorder") == 2
    scratch = [block.first for block in program.plan.blocks if "scratch" in block.values[0]]
    assert scratch == [0]  # the input's own copy


STEPS = [
    conv,
    lambda x: conv(x, x.shape[1], 1) + x,
    lambda x: x + conv(x, x.shape[1], groups=x.shape[1]),
    lambda x: aten.cat([x, x.relu()], 1)[:, :16],
    lambda x: x.reshape(x.shape[0], -1).reshape(x.shape),
    lambda x: x.permute(0, *range(2, x.ndim), 1).reshape(-1, x.shape[1]).reshape(x.shape),
    lambda x: x.transpose(-1, -2),
    lambda x: x[..., ::2],
    lambda x: x.mean([-1], True).expand(x.shape),
    lambda x: x.split(x.shape[0] - 1 or 1)[0],
    lambda x: x.contiguous(),
    lambda x: shuffle(conv(x)),
]


@pytest.mark.parametrize("seed", range(40))
def test_outputs_keep_their_values_and_strides_whatever_the_layout_of_the_input(seed):
    rng = np.random.default_rng(seed)
    shape = (2, 8, 6, 5, 3)[: 3 + seed % 3]
    order = [[*range(len(shape))], [0, *range(2, len(shape)), 1], rng.permutation(len(shape))]
    x = ok.ops.fused.reorder(noise(*shape), [*map(int, order[rng.integers(3)])])
    steps = [STEPS[k] for k in (rng.integers(3), *rng.integers(len(STEPS), size=6))]

    def model(x):
        values = [x]
        for step in steps:
            values.append(step(values[-1]))
        return values[3], values[-1]

    g = graph.capture(model, {"x": x})
    with ok.kernel_library("optimized"):
        compiled = graph.compile(g)
        assert "fused::convolution" in compiled.program({"x": x}).plan.steps
        found = compiled({"x": x})
    assert_alike(found, graph.run(g, {"x": x}))


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_a_network_stays_channels_last_and_gives_the_runtimes_scores(onnxruntime, name):
    model = network(name)
    model.graph.output.add(name=model.graph.node[-1].input[0])
    g = graph.from_onnx(model)
    feed = {g.pulls[0].name: noise(1, 3, 224, 224).numpy()}
    compiled = graph.compile(g)
    for found, wanted in zip(compiled(feed), run_in_runtime(onnxruntime, model, feed), strict=True):
        assert np.abs(found.numpy() - wanted).max() <= 1e-5 * np.abs(wanted).max()
    plan = compiled.program(feed).plan
    steps = [plan.steps[block.first] for block in plan.blocks if "scratch" in block.values[0]]
    # The first layer copies its input, as do four depthwise ones whose last vector is not full.
    assert steps.count("fused::convolution") == (5 if name == "shufflenet" else 1)
    assert plan.steps.count("fused::reorder") == (16 if name == "shufflenet" else 0)


def test_one_program_convolves_and_pools_images_of_any_size():
    def model(x):
        y = aten.max_pool2d(conv(x, 16).relu(), [3, 3], [2, 2], [1, 1])
        y = conv(conv(y, 16) + y, 16, groups=16)
        y = aten.convolution(y, noise(16, 9, 4, 4), None, [2], [1], [1], True, [0], 1)
        return conv(y, 1)

    g = graph.capture(model, {"x": ok.empty(("n", 3, "h", "w"), device="meta")})
    compiled = graph.compile(g)
    for n, h, w in [(2, 31, 40), (3, 9, 57), (2, 12, 7)]:
        inputs = {"x": noise(n, 3, h, w)}
        assert_alike(compiled(inputs), graph.run(g, inputs))
    assert "with one program" in repr(compiled) and "Python issues" not in repr(compiled)
