"""Dispatch modes, held to TorchDispatchMode and torch.utils.flop_counter."""

import threading

import pytest

import opkit as ok

aten = ok.ops.aten


class Names(ok.DispatchMode):
    def __init__(self, seen=None, tag=""):
        self.seen, self.tag = [] if seen is None else seen, tag

    def dispatch(self, op, args, kwargs):
        self.seen.append(self.tag + op.name)
        return op(*args, **kwargs)


def test_a_mode_sees_the_calls_that_pytorchs_sees(torch):
    class TorchNames(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **(kwargs or {}))

    def program(aten):
        x = aten.ones([2, 3])
        y = aten.matmul(x, x.t()).exp()
        y[0].mul_(2)
        aten.neg.out(x, out=aten.reshape(aten.zeros([6]), [2, 3]))

    seen = []
    with TorchNames():
        program(torch.ops.aten)
    with Names() as mode:
        program(aten)
    assert mode.seen == seen


def test_the_innermost_mode_goes_first_and_is_off_in_its_handler():
    class Noisy(Names):
        def dispatch(self, op, args, kwargs):
            aten.neg(args[0])
            return super().dispatch(op, args, kwargs)

    seen, x = [], ok.tensor([1.0])
    with Names(seen, "outer "), Noisy(seen, "inner "):
        x.exp()
    assert seen == ["outer aten::neg", "inner aten::exp", "outer aten::exp"]


def test_a_handler_can_enter_its_mode_again_to_see_a_decomposition():
    class Decompose(Names):
        def dispatch(self, op, args, kwargs):
            if op is aten.neg.default:
                with self:
                    return args[0] * -1
            return super().dispatch(op, args, kwargs)

    with Decompose() as mode:
        assert (-ok.tensor([2.0])).tolist() == [-2.0]
    assert mode.seen == ["aten::mul.Tensor"]


def test_a_mode_can_send_a_factory_to_another_device():
    class OnMeta(ok.DispatchMode):
        def dispatch(self, op, args, kwargs):
            return op(*args, **kwargs | {"device": "meta"})

    with OnMeta():
        assert aten.zeros([10**6, 10**6]).device == "meta"


def test_an_exception_leaves_the_modes_and_keys_as_they_were():
    x = ok.tensor([1.0])
    before = repr(ok.explain(aten.exp, x))
    with pytest.raises(KeyError), Names() as mode:
        with pytest.raises(ok.ShapeError):
            aten.mm(x, x)
        x.exp()
        raise KeyError
    x.log()
    assert mode.seen == ["aten::mm", "aten::exp"]
    assert repr(ok.explain(aten.exp, x)) == before


def test_modes_can_be_left_in_any_order():
    first, second = Names().__enter__(), Names().__enter__()
    first.__exit__()
    aten.ones([1])
    second.__exit__()
    aten.zeros([1])
    assert (first.seen, second.seen) == ([], ["aten::ones"])


def test_a_mode_belongs_to_its_thread():
    with Names() as mode:
        thread = threading.Thread(target=lambda: aten.ones([1]))
        thread.start()
        thread.join()
    assert mode.seen == []


def test_the_python_key_without_a_mode_passes_the_call_on():
    with ok.include_keys("Python"):
        assert aten.ones([1]).tolist() == [1.0]


def test_a_handler_that_forgets_to_return_is_named():
    class Forgetful(ok.DispatchMode):
        def dispatch(self, op, args, kwargs):
            op(*args, **kwargs)

    message = "Forgetful.dispatch must return Tensor, found None"
    with Forgetful(), pytest.raises(ok.ArgumentError, match=message):
        aten.ones([1])


def test_a_mode_sees_the_backward_pass_with_the_very_tensors_of_the_forward_pass():
    class Arguments(ok.DispatchMode):
        def dispatch(self, op, args, kwargs):
            seen.append((op.name, args))
            result = op(*args, **kwargs)
            assert not result.requires_grad  # autograd has had its turn
            return result

    seen, x = [], ok.tensor(1.0, requires_grad=True)
    with Arguments():
        y = x.exp()
        y.backward()
    assert [name for name, _ in seen[:3]] == ["aten::exp", "aten::ones", "aten::mul.Tensor"]
    assert seen[2][1][1] is y


def test_the_logger():
    with ok.LoggingMode() as log:
        x = aten.ones([2], dtype="int32")
        with pytest.raises(ok.ShapeError):
            x.view(3)
    assert repr(log).splitlines() == [
        "aten::ones([2], dtype=int32) -> int32[2]",
        "aten::view(int32[2], [3]) raised ShapeError",
    ]
