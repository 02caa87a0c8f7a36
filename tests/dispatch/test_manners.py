"""What a person in a notebook meets: blocks that are kept or shown, and advice after a slip."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import opkit as ok
from opkit.kernels.libraries import current_library

aten = ok.ops.aten


@pytest.mark.parametrize(
    "block",
    [ok.kernel_library("portable"), ok.trace(), ok.include_keys("FPGA"), ok.exclude_keys("Python")],
    ids=["library", "trace", "include", "exclude"],
)
def test_a_block_can_be_shown_and_entered_again(block):
    def state():
        return current_library(), repr(ok.explain(aten.exp, ok.empty(1)))

    before = state()
    assert "0x" not in repr(block)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), block, block:
            raise ZeroDivisionError
        assert state() == before


def test_one_block_serves_several_threads_and_decorates():
    portable = ok.kernel_library("portable")
    with portable, ThreadPoolExecutor(1) as pool:
        assert pool.submit(portable(current_library)).result() == "portable"
        assert pool.submit(current_library).result() == "auto"
        assert current_library() == "portable"


@pytest.mark.parametrize("call", [lambda: aten.cat([]), lambda: aten.add(1, 2)])
def test_a_call_without_its_tensors_is_told_to_pass_one(call):
    with pytest.raises(ok.UnsupportedError, match="Pass at least one tensor"):
        call()


def test_a_method_of_one_overload_is_pointed_to():
    with pytest.raises(ok.UnknownOperatorError, match=r"as in \.default\.table"):
        aten.exp.table()


def test_a_trace_of_a_matrix_is_refused():
    with pytest.raises(TypeError, match=r"trace\(\) takes 0 positional arguments"):
        ok.trace(ok.ones(2, 2))
