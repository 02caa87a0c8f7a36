"""PyTorch's spellings: each gives PyTorch's result, and the names are derived and complete."""

import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opkit as ok
from opkit import graph
from opkit.core.tensor_base import TensorBase
from opkit.variants import aten, generate

LINES = Path(__file__).with_name("spellings.txt").read_text(encoding="utf-8").splitlines()
SPELLINGS = [line for line in LINES if line and not line.startswith("#")]


def evaluate(line, t, functional):
    rng = np.random.default_rng(0)
    shapes = {"x": (3, 4), "y": (3, 4), "v": (4,), "b": (2, 3, 4)}
    names = {name: t.tensor(rng.normal(size=s).astype("float32")) for name, s in shapes.items()}
    names |= {"i": t.tensor([2, 1, 0, 1]), "m": names["x"] > 0, "t": t, "F": functional}
    return eval(line, names)


def assert_same(found, expected, torch):
    if isinstance(expected, torch.Tensor):
        assert (str(found.dtype), found.shape, found.requires_grad) == (
            str(expected.dtype).removeprefix("torch."),
            expected.shape,
            expected.requires_grad,
        )
        np.testing.assert_allclose(found.double().tolist(), expected.tolist(), 1e-5, 1e-6)
    elif isinstance(expected, tuple | list):
        assert isinstance(found, tuple) == isinstance(expected, tuple)
        assert getattr(found, "_fields", ()) == getattr(expected, "__match_args__", ())
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs, torch)
    else:
        assert (found, isinstance(found, bool)) == (expected, isinstance(expected, bool))


@pytest.mark.parametrize("line", SPELLINGS)
def test_a_spelling_gives_what_it_gives_in_pytorch(torch, line):
    try:
        expected = evaluate(line, torch, torch.nn.functional)
    except (TypeError, IndexError, RuntimeError):
        assert line.count("), ") == 0, "a line that PyTorch refuses must hold one call"
        with pytest.raises(ok.OpkitError):
            evaluate(line, ok, ok)
    else:
        assert_same(evaluate(line, ok, ok), expected, torch)


def test_the_generated_files_are_what_the_registry_gives():
    for path, text in generate.files().items():
        assert path.read_text(encoding="utf-8") == text, "run: python -m opkit.variants.generate"


def test_every_operator_is_a_function():
    names = [name for name in dir(ok.ops.aten) if not name.startswith("__")]
    assert [name for name in names if not callable(getattr(ok, name, None))] == []
    assert not {*ok.__all__} & {*aten.__all__}  # such as `trace`, which keeps its own meaning


def test_an_operator_is_a_method_exactly_where_pytorch_has_one(torch):
    public = [name for name in dir(ok.ops.aten) if not name.startswith("_")]
    differing = [name for name in public if hasattr(ok.Tensor, name) != hasattr(torch.Tensor, name)]
    assert differing == []


def test_no_attached_method_is_hidden_by_one_of_the_class():
    class Empty:
        __slots__ = ()

    assert vars(ok.Tensor).keys() & vars(TensorBase).keys() == vars(Empty).keys()


def test_the_names_are_there_before_any_operator_is_loaded_and_hide_no_builtin():
    code = """
from opkit import *
import sys, opkit
assert opkit.Tensor.softmax and opkit.zeros and "zeros" in dir(opkit)
assert "opkit.kernels.aten" not in sys.modules
assert max(1, 2) == 2 and float("1") == 1
assert "aten::zeros.out" in repr(opkit.zeros)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (lambda x: x.sofmax, "Did you mean 'softmax'?"),
        (lambda x: x.gelu, "use ok.gelu"),
        (lambda x: x.astype, ".to(dtype)"),
        (lambda x: ok.zeroes, "Did you mean 'zeros'?"),
        (lambda x: ok.cross_entropy, "Did you mean 'cross_entropy_loss'?"),
        (lambda x: ok.nn, "no nn.Module"),
    ],
)
def test_a_missing_name_gets_a_suggestion(mistake, hint):
    with pytest.raises(AttributeError) as caught:
        mistake(ok.zeros(1))
    assert hint in str(caught.value)
    assert hint in str(pickle.loads(pickle.dumps(caught.value)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.sum(dims=0), "no argument 'dims'. Did you mean 'dim'?"),
        (lambda x: x.sum(0, 1), "'keepdim' must be bool, found int 1"),
        (lambda x: x.sum(dim=0, axis=1), "no argument 'axis'"),
        (lambda x: x.softmax(), "'dim' is missing"),
        (lambda x: ok.exp(x, requires_grad=True), "no argument 'requires_grad'"),
        (lambda x: ok.exp(x.numpy()), "Wrap it with ok.from_numpy"),
        (lambda x: ok.flatten(x, out=x), "no argument 'out'"),
        (lambda x: ok.max(x, 0, out=x), "aten::max"),
        (lambda x: ok.full((2,), x.sum().requires_grad_()), "must be Scalar, found Tensor"),
    ],
)
def test_a_wrong_call_is_told_what_is_wrong(mistake, message):
    with pytest.raises(ok.ArgumentError) as caught:
        mistake(ok.zeros(2, 3))
    assert message in str(caught.value)


def test_a_function_serves_wherever_an_operator_does():
    x = ok.ones(2, 3)
    assert ok.explain(ok.var, x, 1, False).op == "aten::var.dim"
    assert ok.explain(ok.zeros, 2, 3).op == "aten::zeros"
    g = graph.Graph()
    g.push("y", g.call(ok.softmax, g.pull("x", "float32", ("n", 3)), -1))
    np.testing.assert_allclose(graph.run(g, {"x": x})[0], np.full((2, 3), 1 / 3), 1e-6)
    assert pickle.loads(pickle.dumps(ok.exp))(x).tolist() == x.exp().tolist()
    assert "aten::exp.out(" in inspect.getdoc(ok.exp)


def test_named_lengths_pass_through_the_everyday_methods():
    x = ok.empty(("n", 4, 6), device="meta")
    y = x.view(x.size(0), -1).float().chunk(2, dim=1)[0]
    assert (str(y.size()), str(y.numel()), x.is_contiguous()) == ("(n, 12)", "12*n", True)


def test_capture_checks_what_the_methods_read():
    def by_layout(x):
        return x + 1 if x.is_contiguous() else x - 1

    g = graph.capture(by_layout, {"x": ok.zeros(2, 2)})
    with pytest.raises(ok.OpkitError, match="strides"):
        graph.run(g, {"x": ok.zeros(2, 2).t()})
    g = graph.capture(lambda x: x + x[1].storage_offset(), {"x": ok.zeros(2, 2)})
    with pytest.raises(ok.OpkitError, match="strides"):
        graph.run(g, {"x": ok.zeros(2, 2).t()})
    g = graph.capture(lambda x: x.clamp(0, x.max()) * ok.arange(x.sum().long()), {"x": ok.ones(2)})
    with pytest.raises(ok.OpkitError, match="as a number"):
        graph.run(g, {"x": ok.zeros(2)})


def test_set_grad_enabled_is_a_block_or_a_switch():
    with ok.set_grad_enabled(False):
        assert not ok.is_grad_enabled()
        ok.set_grad_enabled(True)
        assert ok.is_grad_enabled()
        ok.set_grad_enabled(False)
    assert ok.is_grad_enabled()


def test_data_can_be_updated_or_replaced():
    p = ok.ones(2, requires_grad=True)
    p.data -= 0.5
    before = p.data
    p.data = ok.zeros(2)
    (p * p + p).sum().backward()
    assert (before.tolist(), p.tolist(), p.grad.tolist()) == ([0.5] * 2, [0.0] * 2, [1.0] * 2)
    with pytest.raises(ok.InvalidValueError, match="must be float32"):
        p.data = ok.zeros(3)
