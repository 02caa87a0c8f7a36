"""DFT, STFT and MelWeightMatrix. A complex number is a pair on the last axis, as in ONNX.

aten has no complex dtype here, so a transform is built from real products, in float64. A short one
is one product by the matrix of its roots of unity. A long one is split into short ones (Cooley and
Tukey), or is first turned into a convolution if its length has no small factor (Bluestein).
"""

import math
from typing import NamedTuple

from opkit.core.conditions import known, require, require_equal, wrap_axis
from opkit.core.dims import Dim, product
from opkit.core.dtypes import float64, int64
from opkit.core.errors import InvalidValueError, UndecidedError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import FakeTensor, lengths, numbers
from opkit.graph.onnx.ops.common import is_meta_or_empty, padded, scalar, unknown_shape, zeros
from opkit.graph.onnx.schemas import dtype_of
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_MOST_DIRECT = 64  # the longest transform that is one product


class Complex(NamedTuple):
    real: Tensor
    imag: Tensor

    def times(self, other: "Complex") -> "Complex":
        (a, b), (c, d) = self, other
        return Complex(a * c - b * d, a * d + b * c)

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def resized(self, length: Dim) -> "Complex":
        """Cut the last axis, or pad it with zeros."""
        return Complex(*(padded(part, [(0, length - part.shape[-1])]) for part in self))


def _roots(powers: Tensor, n: int) -> Complex:
    """exp(-2πi·powers/n). It is exact on the axes, where a residue's sign would flip a phase."""
    steps = powers % n
    angles = steps.to(float64) * (-2 * math.pi / n)
    cos = aten.masked_fill(aten.cos(angles), (4 * steps == n) | (4 * steps == 3 * n), 0)
    return Complex(cos, aten.masked_fill(aten.sin(angles), 2 * steps % n == 0, 0))


def _table(rows: int, columns: int, n: int, device: str) -> Complex:
    row, column = (aten.arange(each, dtype=int64, device=device) for each in (rows, columns))
    return _roots(aten.unsqueeze(row, 1) * column, n)


def _fft(x: Complex) -> Complex:
    """The forward transform of each row of a matrix."""
    rows, n, device = x.real.shape[0], int(x.real.shape[1]), x.real.device
    if n <= _MOST_DIRECT:
        cos, sin = _table(n, n, n, device)
        return Complex(x.real @ cos - x.imag @ sin, x.real @ sin + x.imag @ cos)
    p = next((factor for factor in range(_MOST_DIRECT, 1, -1) if n % factor == 0), None)
    if p is None:
        return _by_convolution(x, n)
    q = n // p

    def swapped(z: Complex, first: int, second: int, shape: list[Dim]) -> Complex:
        cubes = (aten.reshape(part, [rows, first, second]) for part in z)
        return Complex(*(aten.reshape(aten.transpose(cube, 1, 2), shape) for cube in cubes))

    short = swapped(_fft(swapped(x, p, q, [rows * q, p])), q, p, [rows, p, q])
    turned = short.times(_table(p, q, n, device))
    rest = _fft(Complex(*(aten.reshape(part, [rows * p, q]) for part in turned)))
    return swapped(rest, p, q, [rows, n])


def _by_convolution(x: Complex, n: int) -> Complex:
    """jk is (j² + k² - (k - j)²) / 2, so the sum is a convolution, which may have any length."""
    size = 1 << (2 * n - 2).bit_length()
    places = aten.unsqueeze(aten.arange(size, dtype=int64, device=x.real.device), 0)
    distances = aten.minimum(places, size - places)
    circle = _roots(distances * distances, 2 * n)
    chirp = circle.resized(n)
    spectrum = _fft(x.times(chirp).resized(size)).times(_fft(circle.conjugate()))
    return _inverse_fft(spectrum).resized(n).times(chirp)


def _inverse_fft(x: Complex) -> Complex:
    return Complex(*(part / x.real.shape[1] for part in _fft(x.conjugate()).conjugate()))


def _transform(x: Tensor, n: Dim, inverse: int, onesided: int) -> Tensor:
    """Along the last axis but one, of which it reads `n` numbers."""
    *batch, _, parts = x.shape
    require((parts == 1) | (parts == 2), f"the last axis of {x.shape} must have length 1 or 2.")
    require(n > 0, f"the transform's length must be positive, found {n}.")
    if onesided:
        kind = "complex" if inverse else "real"
        require(parts == (2 if inverse else 1), f"with 'onesided', its input must be {kind}.")
    gives_real = bool(inverse and onesided)
    shape = (*batch, n // 2 + 1 if onesided and not inverse else n, 1 if gives_real else 2)
    if is_meta_or_empty(shape, x):
        return zeros(shape, x)
    if not isinstance(n, int):  # while compiling: the steps depend on its factors
        raise UndecidedError("the transform's length must be a constant.")
    rows = aten.reshape(x.to(float64), [product(batch), *x.shape[-2:]])
    real = aten.select(rows, 2, 0)
    z = Complex(real, aten.select(rows, 2, 1) if parts == 2 else zeros(real.shape, real))
    if gives_real:  # each bin but the first and the middle one stands for its mirror image too
        bins = aten.arange(n // 2 + 1, dtype=int64, device=x.device)
        z = Complex(*(part * (1 + (2 * bins % n != 0)) for part in z.resized(n // 2 + 1)))
    z = (_inverse_fft if inverse else _fft)(z.resized(n)).resized(shape[-2])
    return aten.reshape(aten.stack(list(z[: 1 if gives_real else 2]), 2), shape).to(x.dtype)


@operator("DFT", since=17)
def dft(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    require(x.ndim >= 2, f"'input' needs a signal's axis and a last one, found shape {x.shape}.")
    if (axis := wrap_axis(axis, x.ndim, "axis")) == x.ndim - 1:
        raise InvalidValueError(
            "'axis' cannot be the last, which holds the complex numbers' parts."
        )
    n = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    if length is not None:
        (n,) = lengths(scalar(length, "dft_length"), "dft_length")
    return aten.transpose(_transform(aten.transpose(x, axis, -2), n, inverse, onesided), axis, -2)


@operator("DFT", since=20)
def dft_with_axis_input(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    (place,) = (-2,) if axis is None else numbers(scalar(axis, "axis"), "axis")
    if place is not None:
        return dft(x, length, axis=int(place), inverse=inverse, onesided=onesided)
    keeps_lengths = length is None and not onesided
    signal = x.shape[:-1] if keeps_lengths else unknown_shape(x.ndim - 1, x, "axis").shape
    return FakeTensor((*signal, 1 if inverse and onesided else 2), x.dtype)


@operator("STFT", since=17)
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    """As in ONNX Runtime, a real signal may lack the last axis. PyTorch exports it so."""
    require(signal.ndim in (2, 3), f"'signal' needs 2 or 3 axes, found shape {signal.shape}.")
    x = aten.unsqueeze(signal, 2) if signal.ndim == 2 else signal
    (step,), size = lengths(scalar(frame_step, "frame_step"), "frame_step"), x.shape[1]
    if frame_length is not None:
        (size,) = lengths(scalar(frame_length, "frame_length"), "frame_length")
    if window is not None:
        require(window.ndim == 1, f"'window' must have one axis, found shape {window.shape}.")
        given = window.shape[0] if frame_length is None else size
        size = require_equal(given, window.shape[0], "'frame_length' and the length of 'window'")
    require((step > 0) & (size > 0), f"a frame's step {step} and length {size} must be positive.")
    require(size <= x.shape[1], f"a frame of {size} is longer than the signal {signal.shape}.")
    count = (x.shape[1] - size) // step + 1
    if x.is_meta:
        frames: Tensor = FakeTensor((x.shape[0], count, size, x.shape[2]), x.dtype)
    else:
        frames = aten.transpose(aten.unfold(x.to(float64), 1, size, step), 2, 3)
        frames = frames if window is None else frames * aten.unsqueeze(window, 1)
    # A complex signal's spectrum has no symmetry, yet ONNX Runtime cuts it all the same.
    cuts_complex = bool(onesided) and known(x.shape[2] == 2)
    y = _transform(frames, size, 0, 0 if cuts_complex else onesided).to(x.dtype)
    return aten.narrow(y, 2, 0, size // 2 + 1) if cuts_complex else y


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bands: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower: Tensor,
    upper: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """A triangle for each band. Their corners are evenly spaced in mels, and lie on whole bins."""
    (count,) = lengths(scalar(bands, "num_mel_bins"), "num_mel_bins")
    (n,) = lengths(scalar(dft_length, "dft_length"), "dft_length")
    require((count >= 0) & (n >= 0), f"it cannot have {count} bands over a length of {n}.")
    low, high = (
        aten.log1p(scalar(edge, "an edge").to(float64) / 700) for edge in (lower, upper)
    )  # mels, but for a factor that cancels
    steps = aten.arange(count + 2, dtype=float64, device=bands.device)
    hertz = 700 * aten.expm1(low + steps * ((high - low) / (count + 2)))
    corners = aten.floor(hertz * (n + 1) / scalar(sample_rate, "sample_rate"))
    left, peak, right = (aten.narrow(corners, 0, start, count) for start in range(3))
    bins = aten.unsqueeze(aten.arange(n // 2 + 1, dtype=float64, device=bands.device), 1)
    slope = aten.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return aten.where(bins == peak, 1, aten.clamp(slope, 0)).to(dtype_of(output_datatype))
