"""Gradients of users' own operators."""

import numpy as np
import pytest

import opkit as ok
from opkit import kernels

aten = ok.ops.aten


def leaf(*values):
    return ok.tensor(list(values), "float64", requires_grad=True)


def cube_in_numpy(x):
    return ok.tensor(x.numpy() ** 3)


@pytest.fixture
def cube(lib):
    op = lib.define("cube(Tensor x) -> Tensor")
    lib.impl("cube", cube_in_numpy, "CPU")
    return op


def test_a_catch_all_differentiates_through_its_body(lib):
    op = lib.op("softplus(Tensor x) -> Tensor", lambda x: (x.exp() + 1).log())
    assert op(leaf(1.0)).grad_fn.name() == "LogBackward"
    assert ok.gradcheck(op, leaf(-1.0, 2.0))


def test_a_catch_all_in_numpy_is_refused_until_it_has_a_formula(lib):
    op = lib.op("cube(Tensor x) -> Tensor", cube_in_numpy)
    with pytest.raises(ok.AutogradError, match="register_gradient"):
        op(leaf(1.0))
    ok.register_gradient(lib, "cube", {"x": lambda grad, x: 3 * x * x * grad})
    assert ok.gradcheck(op, leaf(-1.0, 2.0))


def test_with_no_formula_forward_works_and_backward_says_so(cube):
    x = leaf(2.0)
    y = cube(x) + x
    assert y.tolist() == [10.0]
    with pytest.raises(ok.AutogradError, match="demo::cube has no gradient formula for 'x'"):
        y.backward()
    assert x.grad is None


def test_a_formula_lasts_as_long_as_its_library(cube):
    with ok.Library("demo", "gradients") as gradients:
        ok.register_gradient(
            gradients, "cube", {"x": lambda grad, x, result: 3 * result / x * grad}
        )
        assert ok.gradcheck(cube, leaf(1.0, 2.0))
    assert cube.table()["AutogradCPU"].source == "fallback"


def test_a_built_in_formula_can_be_overridden():
    x = leaf(-1.0)
    with ok.Library("aten", "straight through") as library:
        ok.register_gradient(library, "relu", {"self": lambda grad: grad})
        assert ok.grad(x.relu(), x)[0].tolist() == [1.0]
    assert ok.grad(x.relu(), x)[0].tolist() == [0.0]


def test_a_definition_gets_gradients_for_all_its_overloads(lib):
    grad = {"self": lambda grad, self: 2 * self * grad}
    op = kernels.pointwise(
        lib, "square(Tensor self) -> Tensor", kernels.PROMOTE, np.square, grad=grad
    )
    assert ok.gradcheck(op, leaf(1.0, 3.0))
    assert ok.gradcheck(lambda x: ok.ops.demo.square_(x.clone()[1:]), leaf(1.0, 3.0))


def test_several_outputs(lib):
    def kernel(x):
        return x * 2, x > 0, x.exp(), 7

    def formula(grad, result):
        seen.append([each is not None for each in grad])
        return grad[2] * result[2]

    seen, op = [], lib.define("four(Tensor x) -> (Tensor, Tensor, Tensor, int)")
    lib.impl("four", kernel, "CPU")
    ok.register_gradient(lib, "four", {"x": formula})
    x = leaf(0.0)
    outputs = op(x)
    assert [each.requires_grad for each in outputs[:3]] == [True, False, True]
    outputs[2].backward()
    assert (seen, x.grad.tolist()) == ([[False, False, True, False]], [1.0])


def test_lists_and_optional_tensors(lib):
    def kernel(xs, scale):
        return [x * (1 if scale is None else scale) for x in xs if x is not None]

    def of_xs(grad, xs_shape, scale):
        grads = iter(grad)
        found = [None if shape is None else next(grads) for shape in xs_shape]
        return [g if g is None or scale is None else g * scale for g in found]

    def of_scale(grad, xs):
        pairs = zip(grad, [x for x in xs if x is not None], strict=True)
        return sum((g * x).sum() for g, x in pairs if g is not None)

    op = lib.define("scaled(Tensor?[] xs, Tensor? scale=None) -> Tensor[]")
    lib.impl("scaled", kernel, "CPU")
    ok.register_gradient(lib, "scaled", {"xs": of_xs, "scale": of_scale})
    xs = [leaf(1.0, 2.0), None, leaf(5.0).detach(), leaf(3.0)]
    assert ok.gradcheck(op, [xs])
    assert ok.gradcheck(op, [xs, leaf(2.0)[0]])


def test_an_argument_without_a_formula_is_an_error_only_if_it_needs_one(lib):
    op = lib.define("pick(Tensor x, Dict(str, Tensor) more) -> Tensor")
    lib.impl("pick", lambda x, more: x + more["a"], "CPU")
    ok.register_gradient(lib, "pick", {"x": lambda grad: grad})
    assert ok.gradcheck(op, [leaf(1.0), {"a": leaf(2.0).detach()}])
    with pytest.raises(ok.AutogradError, match="no gradient formula for 'more'"):
        op(leaf(1.0), {"a": leaf(2.0)}).backward()


def test_a_kernel_that_returns_its_input_leaves_that_inputs_history_alone(lib):
    op = lib.define("twice(Tensor x) -> (Tensor, Tensor)")
    lib.impl("twice", lambda x: (x, x), "CPU")
    ok.register_gradient(lib, "twice", {"x": lambda grad: grad[0] - 3 * grad[1]})
    x = leaf(1.0)
    sum(op(x)).backward()
    assert x.is_leaf
    assert x.grad.tolist() == [-2.0]


def test_a_mutable_schema_counts_as_a_write(lib):
    def double(x):
        x.numpy()[...] *= 2

    op = lib.define("double_(Tensor(a!) x) -> ()")
    lib.impl("double_", double, "CPU")
    x, constant = leaf(1.0, 2.0), ok.tensor([1.0, 1.0])
    y = x * constant
    op(constant)
    with pytest.raises(ok.AutogradError, match="changed in place"):
        y.sum().backward()
    with pytest.raises(ok.AutogradError, match="demo::double_: 'x' is a leaf"):
        op(x)

    def function(x):
        y = x.clone()
        op(y[1:])
        return y

    with pytest.raises(ok.AutogradError, match="no gradient formula"):
        function(x).sum().backward()
    ok.register_gradient(lib, "double_", {"x": lambda grad: 2 * grad})
    assert ok.gradcheck(function, x)


@pytest.mark.parametrize("kernel", [lambda x: x[1:], lambda x: x])
def test_a_view_schema_needs_no_formula(lib, kernel):
    op = lib.define("part(Tensor(a) x) -> Tensor(a)")
    lib.impl("part", kernel, "CPU")

    def function(x):
        y = x.clone()
        op(y).mul_(x[0])
        return y, op(x)

    assert ok.gradcheck(function, leaf(2.0, 3.0))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda grad: grad.numpy(), "must be a Tensor or None, found ndarray"),
        (lambda grad: grad[:1], r"shape \(1,\), which does not sum to the tensor's \(2,\)"),
        (lambda grad: grad.view(5), "aten::view"),
    ],
)
def test_a_faulty_formula_is_named(lib, cube, formula, message):
    ok.register_gradient(lib, "cube", {"x": formula})
    with pytest.raises(ok.OpkitError, match=f"the gradient of demo::cube for 'x': .*{message}"):
        cube(leaf(1.0, 2.0)).sum().backward()


@pytest.mark.parametrize("formula", [lambda grad: [grad], lambda grad: grad])
def test_a_list_needs_a_gradient_for_each_tensor(lib, formula):
    op = lib.op("total(Tensor[] xs) -> Tensor", sum)
    ok.register_gradient(lib, "total", {"xs": formula})
    with pytest.raises(ok.AutogradError, match=r"for 'xs\[\d\]' is missing"):
        op([leaf(1.0), leaf(2.0)]).backward()


@pytest.mark.parametrize(
    ("name", "grad", "error", "message"),
    [
        ("cub", {}, ok.UnknownOperatorError, "Define it first"),
        ("cube", {"y": lambda grad: grad}, ok.SchemaError, "no Tensor argument 'y'"),
        ("cube", {"x": lambda grads: grads}, ok.SchemaError, "Did you mean 'grad'"),
        ("cube", lambda grad: grad, ok.ArgumentError, "must be a dict"),
        ("cube.out", {}, ok.SchemaError, "only a functional operator"),
    ],
)
def test_a_bad_registration_changes_nothing(lib, cube, name, grad, error, message):
    lib.define("cube.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
    with pytest.raises(error, match=message):
        ok.register_gradient(lib, name, grad)
    assert cube.table()["AutogradCPU"].source == "fallback"


def test_gradcheck_names_the_wrong_element(lib, cube):
    ok.register_gradient(lib, "cube", {"x": lambda grad, x: 3 * x * x.abs() * grad})
    x = leaf([1.0, 2.0], [-2.0, 1.0])
    with pytest.raises(ok.AutogradError) as refusal:
        ok.gradcheck(lambda k, x: cube(x).sum(1) * k, [1, x])
    assert str(refusal.value) == (
        "gradcheck: the derivative of output 0 at [1] by input 1 at [1, 0] is wrong:\n"
        "autograd gives -12, finite differences give 12. 1 of 8 differ."
    )
    assert (x.tolist(), x.grad) == ([[1, 2], [-2, 1]], None)


def test_gradcheck_catches_a_cut_graph_and_a_forgotten_chain_rule(lib, cube):
    ok.register_gradient(lib, "cube", {"x": lambda x: 3 * x * x})
    for function in (cube, lambda x: x.detach() * 2):
        with pytest.raises(ok.AutogradError, match="is wrong"):
            ok.gradcheck(function, leaf(2.0))
