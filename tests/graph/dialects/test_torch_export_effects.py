"""What an exported program does besides calling operators: writes, state, blocks and branches."""

import copy
import io
import pickle
import warnings
from functools import partial

import numpy as np
import pytest

import opkit as ok
from opkit import graph, viz
from opkit.graph import passes

pytestmark = pytest.mark.slow


def export(torch, function, example, is_dynamic=True):
    class Wrapper(torch.nn.Module):
        def forward(self, x):
            return function(x)

    module = function if isinstance(function, torch.nn.Module) else Wrapper()
    shapes = [{0: torch.export.Dim.DYNAMIC}] if is_dynamic else None
    with warnings.catch_warnings(action="ignore"):
        return torch.export.export(module, (example,), dynamic_shapes=shapes)


def reloaded(torch, program):
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(program, file := io.BytesIO())
        return torch.export.load(io.BytesIO(file.getvalue()))


def assert_same(found, wanted, tolerance=1e-5):
    wanted = wanted if isinstance(wanted, tuple | list) else [wanted]
    for ours, theirs in zip(found, wanted, strict=True):
        assert f"torch.{ours.dtype}" == str(theirs.dtype)
        ours, theirs = ours.numpy().astype(float), theirs.detach().double().numpy()
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


def check(torch, function, program=None, inputs=None, tolerance=1e-5):
    torch.manual_seed(0)
    g = graph.from_torch(program or export(torch, function, torch.randn(6, 4)))
    assert graph.infer(g).unknowns == []
    compiled = graph.compile(pickle.loads(pickle.dumps(g)))
    for x in inputs or (torch.randn(4, 4), torch.randn(9, 4)):
        wanted = function(x.clone())
        found = graph.run(g, {"x": x})
        assert_same(found, wanted, tolerance)
        assert_same(compiled({"x": x}), wanted, tolerance)
        shapes = [graph.at(graph.shape_get(push), x_0=len(x)) for push in g.pushes]
        assert shapes == [each.shape for each in found]
    return g


def through_slices(torch, x):
    y = x * 2
    before, row = y + 0, y[1]
    y[1:, ::2] += 1
    y[:, 3] = 5
    y.t()[1].mul_(3)
    y[2].copy_(torch.arange(4))
    y[y > 2] = -1
    return y, row, before


def through_other_views(torch, x):
    y = x.clone()
    left, right = y.chunk(2, 1)
    flat = y.flatten()
    right.neg_()
    y.diagonal().zero_()
    y.permute(1, 0).unsqueeze(0).narrow(1, 1, 2).add_(1)
    y.unbind(1)[0].sub_(left[:, 1])
    torch.einsum("ij->ji", y)[2].fill_(7)
    flat[-1] = 9
    return y, left, flat


def through_what_may_be_a_view(torch, x):
    y = x + 1
    y.reshape(-1).add_(1)
    y.t().reshape(-1).add_(10)  # a copy
    y.contiguous().mul_(2)
    y.t().contiguous().mul_(20)  # a copy
    y.to(torch.float32).sub_(3)
    y.double().sub_(30)  # a copy
    torch.nn.functional.dropout(y, 0.5, training=False).clamp_(-2, 4)
    y.detach().type_as(x).div_(3)
    return y


def with_other_dtypes_and_forms(torch, x):
    y, whole, flags = x + 1, x.long(), x > 0
    y += x.double()
    whole.gt_(0)
    flags &= x < 1
    out = torch.empty(0)
    torch.mul(x, y, out=out)
    z = torch.nn.functional.silu(x - 1, inplace=True).unsqueeze_(0).transpose_(0, 1)
    z.add_(1)
    return y, whole, flags, out, z, torch.tensor([1.0, 2.0]).add_(x[0, :2])


def through_strides(torch, x):
    y = (x * 2).t()
    y.as_strided((2, 2), (4, 1), 1).add_(100)
    return y, y[1:].as_strided((3, 2), (1, 2))


def inside_no_grad(torch, x):
    y = x + 1
    with torch.no_grad():
        row = y[0]
        y.mul_(2)
    row.add_(1)
    return y, row


@pytest.mark.parametrize(
    "function",
    [
        through_slices,
        through_other_views,
        through_what_may_be_a_view,
        with_other_dtypes_and_forms,
        through_strides,
        inside_no_grad,
    ],
)
def test_writes(torch, function):
    check(torch, partial(function, torch))


def test_a_saved_program_has_the_same_views(torch):
    function = partial(through_what_may_be_a_view, torch)
    check(torch, function, reloaded(torch, export(torch, function, torch.ones(6, 4))))


def test_a_write_that_opkit_cannot_make_is_not_dropped(torch):
    def function(x):
        y = x.clone()
        y[1:].i0_()
        return y, -x

    g = graph.from_torch(export(torch, function, torch.ones(3, 4)))
    assert graph.infer(g).unknowns == [("i0_", "opkit has no operator aten::i0_.")]
    assert [graph.shape_known(push) for push in g.pushes] == [False, True]


def test_a_change_to_a_view_of_an_input_is_refused(torch):
    with pytest.raises(ok.UnsupportedError, match="the program changes 'x'"):
        graph.from_torch(export(torch, lambda x: x.flatten()[1:].relu_(), torch.ones(3, 4)))


def test_no_gradient_leaves_a_no_grad_block(torch):
    def function(x):
        with torch.no_grad():
            scale = x * 3
        return (x * scale).sum()

    x = ok.tensor([1.0, 2.0]).requires_grad_()
    graph.run(graph.from_torch(export(torch, function, torch.ones(2))), {"x": x})[0].backward()
    assert x.grad.tolist() == [3, 6]


def test_autocast_blocks(torch):
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            narrow = torch.nn.functional.linear(x, x[:3], x[0, :3]).relu()
            with torch.autocast("cpu", enabled=False):
                wide = x @ x.t()
            return narrow, wide, narrow.prod(1), x + 1

    check(torch, function, inputs=[torch.arange(n * 4.0).view(n, 4) / 8 for n in (4, 7)])


def cache_model(torch):
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(16, 4))
            self.register_buffer("length", torch.tensor(0), persistent=False)
            self.register_buffer("scale", torch.tensor(2.0))

        def forward(self, x):
            self.keys.index_copy_(0, self.length + torch.arange(x.shape[0]), x)
            self.length += x.shape[0]
            self.keys[-1] += 1
            return self.keys.sum(0) * self.scale, self.keys

    return Cache()


@pytest.mark.parametrize("form", ["exported", "decomposed", "saved"])
def test_buffers_carry_over_from_call_to_call(torch, form):
    model = cache_model(torch)
    program = export(torch, model, torch.ones(3, 4))
    with warnings.catch_warnings(action="ignore"):
        program = program.run_decompositions() if form == "decomposed" else program
    g = graph.from_torch(reloaded(torch, program) if form == "saved" else program)
    assert (len(g.pulls), len(g.pushes), sorted(g.state)) == (1, 2, ["keys", "length"])
    assert graph.infer(g).unknowns == []
    rewritten = passes.remove_dead_nodes(passes.merge_repeated_nodes(passes.fold_constants(g)))
    others = [passes.fuse_pointwise(rewritten), pickle.loads(pickle.dumps(g))]
    runs = [graph.compile(g), *(partial(graph.run, each) for each in (g, *others))]
    twin = copy.deepcopy(model)
    for length in (3, 1, 1, 5):
        x = torch.randn(length, 4)
        wanted = twin(x)
        for run in runs:
            found = run({"x": x})
            assert_same(found, wanted)
            found[1].zero_()  # it is not the state itself
    assert g.state["length"].item() == runs[0].state["length"].item() == 10
    assert model.length.item() == 0 and not model.keys.any()
    assert "b_keys" in str(viz.draw(g))


def test_state_can_be_saved_and_set_and_outlives_a_failure(torch):
    g = graph.from_torch(export(torch, cache_model(torch), torch.ones(3, 4)))
    feed = {"x": np.ones((10, 4), "float32")}
    for owner, run in ((c := graph.compile(g), c), (g, partial(graph.run, g))):
        empty = dict(owner.state)
        first = run(feed)[0].tolist()
        with pytest.raises(IndexError):
            run(feed)
        assert owner.state["length"].item() == 10
        owner.state.update(empty)
        assert run(feed)[0].tolist() == first
    graph.run(g, feed, device="meta")
    assert g.state["length"].item() == 10
    g.state["keys"] = np.zeros((2, 4), "float32")
    with pytest.raises(ok.ShapeError, match=r"state 'keys': it must be float32\[16, 4\]"):
        graph.run(g, feed)


def test_norms_in_training_update_their_statistics(torch):
    nn = torch.nn
    model = nn.Sequential(nn.BatchNorm1d(2), nn.InstanceNorm1d(2, track_running_stats=True))
    g = graph.from_torch(export(torch, model, torch.randn(3, 2, 5)))
    for x in (torch.randn(4, 2, 5), torch.randn(2, 2, 5) + 3):
        assert_same(graph.run(g, {"input": x}), model(x), 1e-4)
    assert len(g.state) == 5
    assert_same(g.state.values(), [model.get_buffer(name) for name in g.state])


def test_buffers_that_share_memory(torch):
    class Model(torch.nn.Module):
        def __init__(self, view):
            super().__init__()
            self.register_buffer("a", torch.zeros(4))
            self.register_buffer("b", view(self.a))

        def forward(self, x):
            self.a.add_(x)
            return self.b * 2

    g = graph.from_torch(export(torch, Model(lambda a: a.view(4)), torch.ones(4), False))
    assert [graph.run(g, {"x": [1.0] * 4})[0].tolist() for _ in "12"] == [[2] * 4, [4] * 4]
    with pytest.raises(ok.UnsupportedError, match="'a', which shares memory with 'b'"):
        graph.from_torch(export(torch, Model(lambda a: a[1:]), torch.ones(4), False))


def test_cond(torch):
    weight = torch.randn(4, 4)

    def function(x):
        def inner(y):
            return torch.cond(y.mean() > 2, lambda: y @ weight, lambda: y * x.shape[0]), y.sum()

        by_data = torch.cond(x.sum() > 0, inner, lambda y: (y.neg().exp_(), y.amax()), (x,))
        by_size = torch.cond(x.shape[0] > 4, lambda y: y[:2] + 1, lambda y: y * 2, (x,))
        return *by_data, by_size

    inputs = [torch.rand(n, 4) + shift for n, shift in ((3, 0), (7, 5), (5, -5))]
    g = check(torch, function, inputs=inputs)
    assert "cond" in str(viz.draw(g))
    kept = graph.compile(g).program({"x": inputs[0]}).kept
    assert len(kept) == 1  # the branch on a size is lowered


def test_all_that_is_missing_is_named_at_once(torch):
    @torch.library.custom_op("opkit_test::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    mystery.register_fake(torch.empty_like)
    turns = torch.polar(torch.ones(2), torch.ones(2))

    def function(x):
        for _ in range(12):
            x = x.i0()
        x = torch.cond(x.sum() > 0, torch.special.i0e, torch.special.i1, (mystery(x),))
        _, x = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (x.sum(), x))
        pairs = torch.view_as_complex(x.view(-1, 2, 2))
        return torch.view_as_real(pairs.conj() * turns)

    g = graph.from_torch(export(torch, function, torch.ones(3, 4)))
    with pytest.raises(ok.UnsupportedError) as refusal:
        graph.compile(g)
    for text in (str(graph.infer(g)), str(refusal.value)):
        for missing in ("i0.", "mystery", "i0e", "i1", "while_loop", "dtype complex64"):
            assert missing in text
        assert "conj" not in text
