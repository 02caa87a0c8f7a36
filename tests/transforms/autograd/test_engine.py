"""The engine and what it adds to a tensor."""

import copy
import gc
import pickle
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import opkit as ok

aten = ok.ops.aten


def leaf(*values):
    return ok.tensor(list(values), requires_grad=True)


def test_gradients_under_broadcasting():
    a, b = aten.ones([2, 1]).requires_grad_(), aten.ones([3]).requires_grad_()
    (a * b).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([[3], [3]], [2, 2, 2])


def train(system, steps=40):
    rng, aten = np.random.default_rng(0), system.ops.aten
    points = rng.normal(size=(64, 2)).astype(np.float32)
    x = system.tensor(points)
    one_hot = system.tensor(np.eye(2, dtype=np.float32)[(points.prod(1) > 0).astype(int)])
    shapes = (16, 2), (16,), (16, 8), (8,), (8, 2)
    weights = [system.tensor(rng.normal(0, 0.5, s).astype(np.float32)) for s in shapes]
    w1, b1, w2, b2, w3 = (weight.requires_grad_() for weight in weights)
    losses = []
    for _ in range(steps):
        logits = (aten.addmm(b1, x, w1.t()).relu() @ w2 + b2).tanh() @ w3
        loss = -(aten._log_softmax(logits, 1, False) * one_hot).sum(1).mean()
        loss.backward()
        losses.append(loss.item())
        with system.no_grad():
            for weight in weights:
                weight -= 0.2 * weight.grad
                weight.grad = None
    return losses


def test_an_mlp_trains_with_pytorchs_losses(torch):
    losses = train(ok)
    np.testing.assert_allclose(losses, train(torch), rtol=1e-5)
    assert losses[-1] < losses[0] / 2


def test_the_attributes_are_pytorchs(torch):
    def attributes(system):
        x, constant = system.tensor([1.0, 2.0], requires_grad=True), system.tensor([3.0, 4.0])
        with system.no_grad():
            unrecorded = x * 2
        written = constant.clone()
        view = written[0]
        written += x
        tensors = [x, constant, x * constant, x > 1, x.detach(), x[0], constant[0], unrecorded]
        tensors += [written, view, x.to(system.tensor([1])), x.contiguous()]
        return [(t.requires_grad, t.is_leaf, t.grad_fn is None) for t in tensors]

    assert attributes(ok) == attributes(torch)


def test_the_graph_can_be_walked():
    x = leaf(1.0)
    node = (ok.tensor([2.0]) * x.exp()).grad_fn
    assert f"{node.name()} {node.next_functions}" == "MulBackward ((None, 0), (<ExpBackward>, 0))"


def test_a_gradient_has_its_leafs_dtype_and_layout():
    narrow = ok.tensor([1.0, 2.0], "bfloat16", requires_grad=True)
    image = ok.empty((2, 3, 4, 2), "float64", layout="NHWC").fill_(1).requires_grad_()
    (narrow * image).sum().backward()
    assert (narrow.grad.dtype, narrow.grad.tolist()) == (narrow.dtype, [24, 24])
    assert image.grad.strides == image.strides


def test_gradients_accumulate_in_memory_of_their_own():
    a, b, seed = leaf(1.0, 2.0), leaf(3.0, 4.0), ok.tensor([1.0, 10.0])
    (a + b).backward(seed)
    first = a.grad
    (a + a + b).backward(a.grad)
    assert a.grad is first
    assert [t.tolist() for t in (a.grad, b.grad, seed)] == [[3, 30], [2, 20], [1, 10]]
    a.grad, b.grad = None, ok.tensor(5.0).expand(2)
    (a + b).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([1, 1], [6, 6])


def test_backward_twice_needs_the_saved_tensors():
    x = leaf(0.0)
    y = x.exp()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(ok.AutogradError, match=r"(?s)aten::exp: an earlier.*retain_graph=True"):
        y.backward()
    nothing_saved = x + 1
    nothing_saved.backward()
    nothing_saved.backward()
    assert x.grad.tolist() == [4.0]


def test_a_failed_backward_changes_nothing():
    x, late = leaf(0.0), leaf(1.0)
    broken = x.exp().add_(1)
    sound = late * late
    with pytest.raises(ok.AutogradError):
        (broken + sound).backward()
    assert late.grad is None
    sound.backward()
    assert late.grad.tolist() == [2.0]


def test_a_leaf_that_stops_requiring_a_gradient_gets_none():
    a, b = leaf(1.0), leaf(2.0)
    y = a * b
    a.requires_grad = False
    y.backward()
    assert (a.grad, b.grad.tolist()) == (None, [1.0])


def test_a_leaf_resized_as_an_out_gets_a_gradient_of_its_new_shape():
    x = leaf(1.0)
    with ok.no_grad():
        aten.ones([3], out=x)
    (x * 2).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_functional_grad():
    x, unused = leaf(1.0, 2.0), leaf(0.0)
    middle = x * x
    outputs, seeds = [middle.sum(), middle * 2], [None, ok.tensor([1.0, 0.0])]
    with pytest.raises(ok.AutogradError, match="do not depend on input 1"):
        ok.grad(outputs, [x, unused], seeds)
    found = ok.grad(outputs, [x, middle, unused], seeds, allow_unused=True)
    assert (found[0].tolist(), found[1].tolist(), found[2]) == ([6, 4], [3, 1], None)
    assert x.grad is None
    assert not found[0].requires_grad


def test_grad_runs_only_the_nodes_on_the_way():
    x, other = leaf(1.0), leaf(0.0)
    assert ok.grad(x * other.exp().add_(1), x)[0].tolist() == [2.0]


def test_a_deep_graph_is_walked_and_freed_without_recursion():
    x = leaf(1.0)
    y = x
    for _ in range(100_000):
        y = aten.alias.default(y)
    y.backward()
    assert x.grad.tolist() == [1.0]
    first = weakref.ref(x.autograd.accumulator)
    del x, y
    assert first() is None


def test_shared_nodes_run_once():
    x = ok.tensor(1.0, "float64", requires_grad=True)
    y = x
    for _ in range(100):
        y = y + y
    assert ok.grad(y, x)[0].item() == 2.0**100


@pytest.mark.parametrize("backward", [False, True])
def test_graphs_have_no_cycles(backward):
    gc.disable()
    try:
        x = leaf(1.0, 2.0)
        y = x * x
        y.add_((y * y).exp())
        y[0].mul_(x[1]).exp_()
        if backward:
            x.exp().sum().backward()
        watched = [weakref.ref(each) for each in (x, y, y.grad_fn, x.autograd.accumulator)]
        del x, y
        assert [each() for each in watched] == [None] * 4
    finally:
        gc.enable()


def test_only_what_a_formula_asks_for_is_kept_and_only_until_backward():
    array = np.ones(2, np.float32)
    x, watched = leaf(1.0, 2.0), weakref.ref(array)
    added = x + ok.from_numpy(array)
    multiplied = x * ok.from_numpy(array)
    del array
    assert watched() is not None
    multiplied.sum().backward()
    assert watched() is None
    assert added.requires_grad


def test_symbolic_shapes():
    x = ok.empty(("batch", 4), device="meta").requires_grad_()
    weight = ok.empty((4, 3), device="meta").requires_grad_()
    bias = ok.empty((3,), device="meta").requires_grad_()
    y = x @ weight + bias
    y[:, 0].mul_(2)
    y.relu().sum().backward()
    assert [t.grad.shape for t in (x, weight, bias)] == [("batch", 4), (4, 3), (3,)]


def test_no_grad_nests_decorates_and_survives_exceptions():
    x = leaf(1.0)

    def is_recorded():
        return (x * 2).requires_grad

    with pytest.raises(KeyError), ok.no_grad():
        with ok.enable_grad():
            assert is_recorded()
        assert not is_recorded()
        raise KeyError
    assert is_recorded()
    assert not ok.no_grad()(is_recorded)()
    assert not ok.no_grad(is_recorded)()

    @ok.no_grad()
    def steps():
        yield is_recorded()
        yield is_recorded()

    assert [(inside, is_recorded()) for inside in steps()] == [(False, True)] * 2


def test_no_grad_still_enters_the_autograd_kernel():
    x = leaf(1.0)
    with ok.no_grad(), ok.trace() as calls:
        x.add_(1)
    assert [call.key for call in calls] == ["AutogradCPU", "ADInplaceOrView", "CPU"]


def test_threads_have_their_own_mode_and_share_a_leaf():
    x = leaf(1.0)

    def work():
        for _ in range(50):
            (x * 2).backward()

    threads = [threading.Thread(target=work) for _ in range(4)]
    with ok.no_grad():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert x.grad.tolist() == [400.0]


def pickled(x):
    return pickle.loads(pickle.dumps(x))


def view_whose_base_was_written(w):
    base = w.detach().clone()
    view = base[1:]
    base.mul_(w)
    return view


ORIGINALS = {
    "leaf": lambda w: w,
    "frozen leaf": lambda w: w.requires_grad_(False),
    "result": lambda w: w * 2,
    "view": lambda w: w[1:],
    "view of a constant": lambda w: w.detach()[1:],
    "view whose base was written": view_whose_base_was_written,
    "grad": lambda w: w.grad,
}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize("kind", ORIGINALS)
def test_copies_are_as_in_pytorch(torch, duplicate, kind):
    def facts(system):
        w = system.tensor([3.0, 4.0], requires_grad=True)
        (w * w).sum().backward()
        original = ORIGINALS[kind](w)
        try:
            twin = duplicate(original)
        except RuntimeError:
            return "refused"
        if duplicate is pickled:  # PyTorch's pickles drop the gradient, and opkit's keep it
            twin.grad = None
        found = [twin.requires_grad, twin.is_leaf, twin.grad is None, twin.tolist()]
        (twin.requires_grad_() * 2).sum().backward()
        twin.detach().zero_()
        return *found, twin.grad.tolist(), w.grad.tolist(), w.requires_grad, original.tolist()

    assert facts(ok) == facts(torch)


def test_a_pickled_leaf_keeps_its_gradient():
    x = leaf(3.0)
    (x * x).backward()
    twin = pickled(x)
    (twin * 2).backward()
    assert (x.grad.tolist(), twin.grad.tolist()) == ([6.0], [8.0])


def test_tensors_that_the_first_release_pickled_come_back_whole():
    stored = pickle.loads(Path(__file__).with_name("stored_tensors.pickle").read_bytes())
    (stored["weight"] * 2).sum().backward()
    stored["column"].zero_()
    assert stored["weight"].grad.tolist() == [8, 10]
    assert stored["base"].tolist() == [[1, 0], [3, 0]]
    assert (stored["half"].dtype.name, stored["half"].tolist()) == ("bfloat16", [1.5])


def test_a_deep_copy_keeps_what_its_tensors_share():
    x = leaf(1.0, 2.0)
    x.grad = ok.tensor([3.0, 4.0])
    twin, again, tail, grad = copy.deepcopy([x, x, x.detach()[1:], x.grad])
    tail.zero_()
    assert (twin is again, twin.grad is grad) == (True, True)
    assert (twin.tolist(), x.tolist()) == ([1, 0], [1, 2])


def test_values_leave_the_graph_only_on_purpose():
    x = leaf(1.5)
    for export in (ok.Tensor.numpy, np.asarray, np.from_dlpack):
        with pytest.raises(ok.AutogradError, match="detach"):
            export(x)
    assert (x.item(), x.tolist(), float(x), f"{x:.1f}") == (1.5, [1.5], 1.5, "1.5")
    assert x.detach().numpy() == 1.5
    assert not ok.tensor(x).requires_grad


def test_reading_grad_of_a_result_warns():
    with pytest.warns(UserWarning, match="only leaves"):
        assert leaf(1.0).exp().grad is None


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x.backward(), ok.AutogradError, r"shape \(2,\), but only a single element"),
        (lambda x: x.backward(ok.tensor([1.0])), ok.ShapeError, r"its gradient \(1,\)"),
        (lambda x: x.backward([1.0, 1.0]), ok.ArgumentError, "found list"),
        (lambda x: x.detach().sum().backward(), ok.AutogradError, "does not require"),
        (lambda x: ok.tensor([1], requires_grad=True), ok.DTypeError, "found int64"),
        (lambda x: x.requires_grad_("no"), ok.ArgumentError, "must be a bool"),
        (lambda x: x.exp().requires_grad_(False), ok.AutogradError, "only a leaf"),
        (lambda x: setattr(x, "grad", 0), ok.ArgumentError, "Tensor or None"),
        (lambda x: setattr(x, "grad", x), ok.InvalidValueError, "its own"),
        (lambda x: setattr(x, "grad", x[:1]), ok.InvalidValueError, r"must be float32\[2\]"),
        (lambda x: ok.grad(x.sum(), 3), ok.ArgumentError, "'inputs' must be"),
        (lambda x: ok.grad(x.sum(), [x, x.detach()]), ok.AutogradError, "input 1 does not"),
        (lambda x: ok.grad([x], x, []), ok.InvalidValueError, "1 outputs, but 0"),
        (lambda x: copy.deepcopy(x.exp()), ok.AutogradError, "only leaves"),
        (lambda x: ok.no_grad(True), ok.ArgumentError, "decorates a function"),
        (lambda x: ok.gradcheck(aten.exp, x), ok.DTypeError, "input 0 must be float64"),
        (lambda x: ok.gradcheck(aten.exp, x.detach()), ok.InvalidValueError, "no input"),
        (lambda x: ok.gradcheck(aten.isnan, x.to("double")), ok.InvalidValueError, "no floating"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(leaf(1.0, 2.0))
