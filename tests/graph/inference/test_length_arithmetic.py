"""Arithmetic on lengths rounds and overflows, and the report says from which size on."""

import numpy as np
import pytest
from onnx_models import parse, run_in_runtime

import opkit as ok
from opkit import graph


@pytest.mark.parametrize(
    ("steps", "longest"),
    [
        ("f = Cast <to=1> (s) n = Cast <to=7> (f)", 2**24),
        ("f = Cast <to=1> (s) g = Mul(f, three) n = Cast <to=7> (g)", 2**24 // 3),
        ("i = Cast <to=6> (s) n = Cast <to=7> (i)", 2**31 - 1),
        ("i = Cast <to=6> (s) j = Mul(i, i) n = Cast <to=7> (j)", 46340),
        ("a = Mul(s, s) n = Mul(a, a)", 55108),
    ],
)
def test_up_to_where_it_is_exact(onnxruntime, steps, longest):
    model = parse(
        f"""g (float[N, 0] x) => (y, n) <float three = {{3}}, int64[1] zero = {{0}}> {{
        s = Shape <end=1> (x) {steps} t = Concat <axis=0> (zero, n) y = ConstantOfShape(t) }}""",
        19,
    )
    shape = graph.infer(graph.from_onnx(model)).values["y"]
    del model.graph.output[0], model.graph.node[-1]  # the runtime needs only the number

    def real(length):
        return run_in_runtime(onnxruntime, model, {"x": np.empty((length, 0), "f")})[0].item()

    assert graph.at(shape, N=longest) == (0, real(longest))
    beyond = [n for n in (longest + 1, longest + 2) if graph.at(str(shape.dims[1]), N=n) != real(n)]
    assert beyond
    for length in beyond:
        with pytest.raises(ok.ShapeError, match="is not known at"):
            graph.at(shape, N=length)
