"""Gradients where tensors share memory and are changed in place."""

import random

import numpy as np
import pytest

import opkit as ok

pytestmark = pytest.mark.slow

aten = ok.ops.aten

VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[-1],
    lambda x: x[None],
    lambda x: x.reshape(-1),
    lambda x: x.squeeze(),
    lambda x: x.as_strided([2], [2]) if x.ndim == 2 and min(x.shape) >= 3 else x[...],
]
WRITES = [
    lambda x, y: x.add_(y),
    lambda x, y: x.sub_(y, alpha=2),
    lambda x, y: x.mul_(y),
    lambda x, y: x.copy_(y),
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.fill_(0.25),
]


def random_program(system, seed, *leaves):
    """Views and writes over three bases, one of which starts with no gradient."""
    rng = random.Random(seed)
    constant = system.tensor(np.arange(12.0).reshape(3, 4) / 10)
    pool = [leaves[0].clone(), leaves[0].t() + 1, constant]
    for _ in range(10):
        x, kind = rng.choice(pool), rng.random()
        if kind < 0.45:
            view = rng.choice(VIEWS)
            if x.ndim and 0 not in x.shape:
                pool.append(view(x))
        elif kind < 0.9:
            other = rng.choice([leaves[1], rng.choice(pool).sum() * 0.1])
            # PyTorch takes a view for a leaf if its base has gained a history since, until asked.
            _ = x.grad_fn
            rng.choice(WRITES)(x, other)
        else:
            pool.append(x[None].expand(2, *x.shape) * 0.5)
    weights = np.random.default_rng(seed)
    return sum((x * system.tensor(weights.normal(size=tuple(x.shape)))).sum() for x in pool)


def leaves_of(system):
    data = np.random.default_rng(0).normal(size=(3, 4)), np.array(1.5)
    return [system.tensor(array).requires_grad_() for array in data]


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_views_and_writes_as_in_pytorch(torch, first):
    for seed in range(first, first + 100):
        answers = []
        for system in (ok, torch):
            leaves = leaves_of(system)
            loss = random_program(system, seed, *leaves)
            (loss + 0 * leaves[1]).backward()
            answers.append([loss.item(), *leaves[0].grad.numpy().flat, leaves[1].grad.item()])
        np.testing.assert_allclose(*answers, rtol=1e-10, atol=1e-12, err_msg=f"seed {seed}")


@pytest.mark.parametrize("seed", range(8))
def test_second_derivatives_of_random_programs(seed):
    def first_derivatives(*leaves):
        loss = random_program(ok, seed, *leaves) * leaves[1]
        return ok.grad(loss * loss, leaves, create_graph=True)

    assert ok.gradcheck(first_derivatives, leaves_of(ok))


@pytest.mark.parametrize("step", [(-1, 1), (1, -1), (-2, -2), (2, 2)])
def test_a_base_with_gaps_or_negative_strides(step):
    def function(x):
        base = ok.from_numpy(np.arange(24.0).reshape(4, 6)[:: step[0], :: step[1]])
        row = base[0]
        base[:, 1].mul_(x[0])
        base[0, :2] += x * x
        return base * 1, row * 1

    x = ok.tensor([2.0, 3.0], "float64", requires_grad=True)
    assert ok.gradcheck(function, x)
    assert ok.gradcheck(lambda x: ok.grad((function(x)[0] ** 2).sum(), x, create_graph=True), x)


def test_as_strided_of_a_tensor_that_overlaps_itself():
    x = ok.tensor([1.0, 2.0, 3.0], "float64", requires_grad=True)
    assert ok.gradcheck(lambda x: x.expand(2, 3).as_strided([2, 2], [1, 1]), x)


def saved_result_changed(system, x):
    y = x.exp()
    y.add_(1)
    return y


def saved_input_changed_through_a_view(system, x):
    y = x.clone()
    z = y.log()
    y[0].mul_(2)
    return z


def saved_input_changed_through_detach(system, x):
    y = x * x
    x.detach().fill_(3)
    return y


def saved_input_changed_as_out(system, x):
    constant = system.tensor([1.0, 2.0])
    y = x * constant
    system.ops.aten.neg.out(constant.clone(), out=constant)
    return y


def parameter_updated_before_backward(system, x):
    y = x * x
    with system.no_grad():
        x -= 1
    return y


def unsaved_input_changed(system, x):
    y = x.clone()
    z = y.exp() + y * system.tensor([1.0, 2.0])
    y.mul_(2)
    return z


def write_through_a_view_made_in_no_grad(system, x):
    y = x.clone()
    with system.no_grad():
        view = y[0]
    return view.mul_(2)


def write_through_a_view_of_a_constant_made_in_no_grad(system, x):
    with system.no_grad():
        view = system.tensor([[1.0, 2.0]])[0]
    return view.mul_(x)


def view_changed_in_no_grad(system, x):
    y = x.clone()
    view = y[:1]
    with system.no_grad():
        view.mul_(2)
    return view * y


def view_as_a_leaf(system, x):
    leaf = system.tensor([[1.0, 2.0]])[0].requires_grad_()
    (leaf[1:] * 3).backward()
    return x * leaf.grad


def set_item(system, x):
    y = system.ops.aten.zeros([2, 2])
    y[0] = x
    y[:, 1] += x * x
    y[1, 0] = 7
    return y


PROGRAMS = [
    (saved_result_changed, r"aten::exp: its gradient needs 'result' \(float32\[2\]\)"),
    (saved_input_changed_through_a_view, "aten::log: .* 'self'.*\n.*version 0, .* version 1"),
    (saved_input_changed_through_detach, "changed in place"),
    (saved_input_changed_as_out, "aten::mul.Tensor: .* 'other'"),
    (parameter_updated_before_backward, "changed in place"),
    (write_through_a_view_made_in_no_grad, "made while gradients were off"),
    (write_through_a_view_of_a_constant_made_in_no_grad, "made while gradients were off"),
    (lambda system, x: x.add_(1), "aten::add_.Tensor: 'self' is a leaf"),
    (lambda system, x: x[0].fill_(1), "'self' is a view of a leaf"),
    (lambda system, x: system.ops.aten.exp.out(x, out=x.detach().clone()), "out= .* 'self'"),
    (lambda system, x: system.ops.aten.exp.out(x.detach(), out=x.clone()), "out= .* 'out'"),
    (lambda system, x: system.ops.aten.gt(x, 1, out=x < 0) * x, None),
    (lambda system, x: system.tensor([0, 0]).copy_(x) * x, None),
    (lambda system, x: x.clone().exp_().relu_(), "aten::exp_: .* 'result'"),
    (lambda system, x: (x * 2).relu_().mul(x), None),
    (lambda system, x: x.clone().zero_(), None),
    (lambda system, x: x.clone().mul_(x.to(system.tensor(np.zeros(1)))), None),
    (lambda system, x: system.ops.aten.gt_(x.clone(), 1) * x, None),
    (unsaved_input_changed, None),
    (view_changed_in_no_grad, None),
    (view_as_a_leaf, None),
    (set_item, None),
]


def gradient(system, program):
    x = system.tensor([1.0, 2.0], requires_grad=True)
    program(system, x).sum().backward()
    return x.grad.tolist()


@pytest.mark.parametrize(("program", "refusal"), PROGRAMS)
def test_the_same_answer_or_refusal_as_pytorch(torch, program, refusal):
    if refusal is None:
        assert gradient(ok, program) == pytest.approx(gradient(torch, program))
        return
    with pytest.raises(RuntimeError):
        gradient(torch, program)
    with pytest.raises(ok.AutogradError, match=refusal):
        gradient(ok, program)


def test_a_refused_write_changes_nothing():
    x = ok.tensor([1.0, 2.0], requires_grad=True)
    y = x.exp()
    for write in (lambda: x.add_(1), lambda: y.add_(aten.ones([3])), lambda: aten.neg(x, out=y)):
        with pytest.raises(ok.OpkitError):
            write()
    y.sum().backward()
    assert x.tolist() == [1.0, 2.0]
    assert x.grad.tolist() == y.tolist()


def test_writes_are_counted_once_even_with_autograd_excluded():
    x = ok.tensor([1.0, 2.0])
    x[0].add_(1)
    with ok.exclude_keys("Autograd"):
        aten.neg(x.clone(), out=x)
    with ok.LoggingMode():
        x.mul_(2)
    assert x.storage.version == 3


def test_a_view_follows_a_base_that_requires_a_gradient_later():
    base = ok.tensor([1.0, 2.0])
    view = base[1]
    base.requires_grad_()
    view.backward()
    assert base.grad.tolist() == [0.0, 1.0]
