"""DFT against NumPy, and STFT against ONNX Runtime on named lengths."""

import numpy as np
import pytest
from onnx_models import check_named, named, one_node

import opkit as ok
from opkit import graph


@pytest.mark.parametrize("n", [1, 2, 20, 67, 134, 400, 4489])  # short, prime, and split
@pytest.mark.parametrize(
    ("inverse", "onesided", "oracle"),
    [(0, 0, np.fft.fft), (1, 0, np.fft.ifft), (0, 1, np.fft.rfft), (1, 1, np.fft.irfft)],
)
def test_dft(n, inverse, onesided, oracle):
    parts = 1 if onesided and not inverse else 2
    x = np.random.default_rng(n).standard_normal((2, 100, 3, parts))
    options = {"inverse": inverse, "onesided": onesided}
    model, feed = one_node("DFT", [x], 20, [np.array(n), np.array(-3)], **options)
    g, wanted = graph.from_onnx(model), oracle(x @ [1, 1j] if parts == 2 else x[..., 0], n, 1)
    with ok.kernel_library("portable"):
        found = graph.run(g, feed)[0].numpy()
    assert graph.infer(g).values["y0"].dims == found.shape
    np.testing.assert_allclose(found @ [1, 1j][: found.shape[-1]], wanted, atol=1e-11)


@pytest.mark.parametrize("shape", [("B", "T"), ("B", "T", 1), ("B", "T", 2)])
@pytest.mark.parametrize("onesided", [0, 1])
def test_stft(shape, onesided, onnxruntime):
    x = np.zeros([n if isinstance(n, int) else 30 for n in shape], "f")
    window = np.hanning(8).astype("f") if x.shape[-1] != 2 else np.ones(8, "f")
    model, _ = one_node("STFT", [x], 17, [np.array(3), window, np.array(8)], onesided=onesided)
    if x.shape[-1] == 2:  # the runtime reads a complex signal's window as complex
        model.graph.node[0].input[2] = ""
    sizes = [{"B": 1, "T": length} for length in (7, 8, 10, 11, 31)]
    report = check_named(onnxruntime, named(model, x0=shape), sizes, exact=True)
    assert graph.at(report.values["y0"], B=2, T=31) == (2, 8, 5 if onesided else 8, 2)
