"""Wrong kernels beside right ones that look alike: atomics, barriers and undefined values."""

import re
from pathlib import Path

import numpy as np
import pytest

import opkit as ok

TEXT = Path(__file__).with_name("races_and_undefined_values.cu").read_text()
SIZES = {n: (int(b), int(t)) for n, b, t in re.findall(r"^CASE\((\w+), (\d+), (\d+)", TEXT, re.M)}
RIGHT = {name: int(value) for name, value in re.findall(r"  // (\w+) = (\d+)$", TEXT, re.M)}
WRONG = {
    name: (found[2], number)
    for number, line in enumerate(TEXT.splitlines(), 1)
    if (found := re.search(r"  // ([\w, ]+): ([\w-]+)$", line))
    for name in found[1].split(", ")
}


def launch(name, names=tuple(SIZES)):
    """One kernel holds all of `names`, so that it is compiled once."""
    calls = " ".join(f"if (which == {i}) {each}(x, y, z);" for i, each in enumerate(names))
    source = f"{TEXT}__global__ void run(const int* x, float* y, int* z, int which) {{ {calls} }}"
    x, z = (ok.tensor(a, "int32", "sim") for a in (np.arange(64), np.zeros(64)))
    y = ok.tensor(np.zeros(64), "float32", "sim")
    ok.cuda.Kernel(source, "run").launch(*SIZES[name], x, y, z, names.index(name))
    return y.tolist()[0]


def fault_of(*arguments):
    with pytest.raises(ok.cuda.KernelFault) as caught:
        launch(*arguments)
    return caught.value


def test_every_case_has_a_verdict():
    assert sorted([*RIGHT, *WRONG]) == sorted(SIZES)


@pytest.mark.parametrize("name", RIGHT)
def test_right(name):
    assert launch(name) == RIGHT[name]


@pytest.mark.parametrize("name", WRONG)
def test_wrong(name):
    fault = fault_of(name)
    assert (fault.kind, fault.line) == WRONG[name], str(fault)


@pytest.mark.parametrize("name", ["argmax_by_helper", "unwritten_by_value", "sum_through_shared"])
def test_a_case_alone_has_the_shadows_that_it_needs(name):
    fault = fault_of(name, [name])
    assert (fault.kind, fault.line) == WRONG[name], str(fault)


def test_an_unwritten_read_names_the_element_the_thread_and_the_use():
    fault = fault_of("unwritten_element")
    assert (fault.array, fault.element, fault.threads[0].thread) == ("a", 3, (3, 0, 0))
    read, use = fault_of("unwritten_sum").lines
    assert use == read + 1
