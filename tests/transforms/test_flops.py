"""The FLOP counter, held to torch.utils.flop_counter."""

import pytest

import opkit as ok

aten = ok.ops.aten


def convolution(x, weight, stride, transposed=False, groups=1):
    def program(aten, make):
        rank = len(x) - 2
        options = [stride] * rank, [1] * rank, [1] * rank, transposed, [0] * rank, groups
        return aten.convolution(make(*x), make(*weight), None, *options)

    return program


PRODUCTS = [
    lambda aten, make: (make(2, 3) @ make(3, 5)).relu() @ make(5, 1),
    lambda aten, make: make(4, 1, 2, 3) @ make(5, 3, 7),
    lambda aten, make: aten.addmm(make(5), make(2, 3), make(3, 5)),
    lambda aten, make: make(2, 0) @ make(0, 5),
]
CONVOLUTIONS = [
    convolution((2, 3, 8, 7), (4, 3, 3, 2), 2),
    convolution((2, 4, 9), (6, 2, 3), 1, groups=2),
    convolution((1, 4, 5, 5), (4, 3, 3, 3), 2, transposed=True, groups=2),
]


def run(system, counter, program, device, backward):
    def make(*shape):
        return system.ops.aten.ones(shape, device=device).requires_grad_()

    with counter:
        result = program(system.ops.aten, make)
        if backward:
            result.sum().backward()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("program", "backward"),
    [*((p, False) for p in PRODUCTS + CONVOLUTIONS), *((p, True) for p in PRODUCTS)],
)
def test_counts_are_pytorchs(torch, program, backward, device):
    from torch.utils.flop_counter import FlopCounterMode

    ours, theirs = ok.FlopCounterMode(), FlopCounterMode(display=False)
    run(ok, ours, program, device, backward)
    run(torch, theirs, program, device, backward)
    expected = {str(op).replace(".", "::"): n for op, n in theirs.flop_counts["Global"].items()}
    assert ours.total == theirs.get_total_flops()
    assert ours.counts == expected


def test_products_with_a_vector_count_too():
    with ok.FlopCounterMode() as counter:
        aten.ones([2, 5]) @ aten.ones([5])
    assert counter.total == 20


def test_symbolic_lengths_give_a_formula():
    with ok.FlopCounterMode() as counter:
        ok.empty(("batch", 4), device="meta") @ ok.empty((4, 3), device="meta")
    assert repr(counter) == "aten::mm  24*batch FLOPs\ntotal     24*batch FLOPs"


@pytest.mark.parametrize("wanted", [[True, False, False], [False, True, True]])
@pytest.mark.parametrize(("transposed", "groups"), [(False, 1), (False, 2), (True, 2)])
def test_the_backward_of_a_convolution(torch, transposed, groups, wanted):
    from torch.utils.flop_counter import FlopCounterMode

    def count(system, counter):
        aten = system.ops.aten
        x, weight = (aten.ones(s, device="meta") for s in ([2, 4, 9], [4, 4 // groups, 3]))
        options = [2], [1], [1], transposed, [0], groups
        grad = aten.convolution(x, weight, None, *options)
        with counter:
            aten.convolution_backward(grad, x, weight, [4], *options, wanted)
        return counter

    ours = count(ok, ok.FlopCounterMode())
    assert ours.total == count(torch, FlopCounterMode(display=False)).get_total_flops()
