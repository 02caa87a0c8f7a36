"""Every built-in gradient formula, against finite differences and against PyTorch."""

import itertools
import operator

import numpy as np
import pytest
from gradient_cases import all_cases, built, call, overload

import opkit as ok
from opkit.dispatch import registry
from opkit.kernels.patterns.definition import definition_of

pytestmark = pytest.mark.slow

CASES = all_cases()


def in_place_name(name):
    name = {"pow.Tensor_Tensor": "pow.Tensor", "pow.Tensor_Scalar": "pow.Scalar"}.get(name, name)
    return name.replace(".", "_.")


def gradients(system, name, args, kwargs, in_place=False):
    args, leaves = built(args, system.tensor)
    if in_place:
        name, args[0] = in_place_name(name), args[0].clone()
    result = call(system, name, args, kwargs)
    result.backward(system.tensor(np.random.default_rng(1).normal(size=tuple(result.shape))))
    return [leaf.grad.numpy() for leaf in leaves]


def assert_all_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-12, atol=1e-14, strict=True)


every_case = pytest.mark.parametrize(("name", "args", "kwargs"), CASES, ids=[c[0] for c in CASES])


@every_case
def test_against_finite_differences(name, args, kwargs):
    assert ok.gradcheck(lambda *args: call(ok, name, args, kwargs), built(args, ok.tensor)[0])


@every_case
def test_second_derivatives_against_finite_differences(name, args, kwargs):
    args, leaves = built(args, ok.tensor)

    def first_derivatives(*args):
        inputs = [x for arg in args for x in (arg if isinstance(arg, list) else [arg])]
        inputs = [x for x in inputs if isinstance(x, ok.Tensor) and x.requires_grad]
        assert len(inputs) == len(leaves)
        return ok.grad(call(ok, name, args, kwargs).tanh().sum(), inputs, create_graph=True)

    assert ok.gradcheck(first_derivatives, args)


@every_case
def test_against_pytorch(torch, name, args, kwargs):
    # PyTorch has a gradient for copy_ but none for copy.
    expected = gradients(torch, name, args, kwargs, in_place=name == "copy.default")
    assert_all_close(gradients(ok, name, args, kwargs), expected)


def works_in_place(name, args, kwargs):
    args = built(args, ok.tensor)[0]
    if not isinstance(args[0], ok.Tensor) or not ok.find_op(f"aten::{in_place_name(name)}"):
        return False
    return overload(ok.ops, name)(*args, **kwargs).shape == args[0].shape


IN_PLACE = [each for each in CASES if works_in_place(*each)]


@pytest.mark.parametrize(("name", "args", "kwargs"), IN_PLACE, ids=[c[0] for c in IN_PLACE])
def test_in_place_overloads_have_the_same_gradient(name, args, kwargs):
    expected = gradients(ok, name, args, kwargs)
    assert_all_close(gradients(ok, name, args, kwargs, in_place=True), expected)


@every_case
def test_backward_runs_on_meta(name, args, kwargs):
    args, leaves = built(args, lambda array: ok.tensor(array, device="meta"))
    call(ok, name, args, kwargs).sum().backward()
    assert [(x.grad.shape, x.grad.device) for x in leaves] == [(x.shape, "meta") for x in leaves]


def test_every_formula_has_a_case():
    covered = {overload(ok.ops, name).name for name, _, _ in CASES}
    with_formulas = {
        op.name
        for name, ops in registry.overloads.items()
        for op in ops
        if name.startswith("aten::") and definition_of(op) and not op.schema.is_mutable
        if op.definition.gradients
    }
    assert with_formulas - covered == set()


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "mod"])
def test_mixed_dtypes_and_numbers_as_in_pytorch(torch, name):
    def gradients(system, operands):
        operands = [system.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
        leaves = [x.requires_grad_() for x in operands if "float" in str(getattr(x, "dtype", ""))]
        getattr(operator, name)(*operands).sum().backward()
        return [torch.from_dlpack(x.grad) for x in leaves]

    floats = [np.array([1.5, 2.0], np.float32), np.array([[0.5], [4.0]]), np.array(1.25)]
    for a, b in itertools.product(floats, [*floats, np.array([2, 3]), 3, 0.75]):
        for pair in ((a, b), (b, a)):
            if name == "mod" and not isinstance(pair[0], np.ndarray):
                continue  # PyTorch has no formula for a number modulo a tensor
            found, expected = gradients(ok, pair), gradients(torch, pair)
            torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


NAN, INF = float("nan"), float("inf")
CORNERS = {
    "abs": lambda x, aten: x.abs(),
    "relu": lambda x, aten: x.relu(),
    "sqrt": lambda x, aten: x.sqrt(),
    "log": lambda x, aten: x.log(),
    "sigmoid": lambda x, aten: x.sigmoid(),
    "tanh": lambda x, aten: x.tanh(),
    "x**0": lambda x, aten: x**0,
    "x**2": lambda x, aten: x**2,
    "0**x": lambda x, aten: 0**x,
    "x**x": lambda x, aten: x**x,
    "x//2": lambda x, aten: aten.div(x, 2, rounding_mode="floor"),
    "ties": lambda x, aten: x[:4].amax([0]),
    "where": lambda x, aten: aten.where(x > 0, x, -x),
    "narrowing": lambda x, aten: x.to(aten.ones([1]).dtype) * 3,
    "sum as float32": lambda x, aten: x.sum(dtype=aten.ones([1]).dtype),
}


@pytest.mark.parametrize("seed", [1.0, INF])
@pytest.mark.parametrize("name", CORNERS)
def test_kinks_ties_and_infinities_as_in_pytorch(torch, name, seed):
    def gradient(system):
        x = system.tensor(np.array([0.0, -1.0, 2.0, 2.0, INF, -INF, NAN])).requires_grad_()
        (CORNERS[name](x, system.ops.aten) * seed).sum().backward()
        return x.grad.numpy()

    assert_all_close([gradient(ok)], [gradient(torch)])
