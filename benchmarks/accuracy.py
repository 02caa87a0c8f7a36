"""The largest error of the optimized float32 kernels, against PyTorch's float64 ones.

    python benchmarks/accuracy.py [NAME ...] [--stride N] [--pairs N]

A function of one argument is given every float32, which takes a minute or two; `--stride` gives it
every Nth instead. A function of two is given random pairs. The exit status is 1 if an error is
over 2 ULP, or if a NaN, an infinity or a sign is wrong.
"""

import argparse

import numpy as np
import torch
from timing import markdown_table

import opkit as ok
from opkit.kernels import PROMOTE, pointwise

UNARY = [
    *("exp", "expm1", "sigmoid", "tanh", "sinh", "cosh", "erf", "gelu", "gelu_tanh", "elu"),
    *("log", "log1p", "log2", "log10", "asinh", "acosh", "atanh", "sqrt", "rsqrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
]
BINARY = ["pow", "atan2", "fmod"]
BLOCK = 1 << 16
BOUND = 2

# The error in units in the last place of a float32 as large as `size`. It is infinite where a NaN,
# an infinity or a sign is wrong. In NumPy, this would take most of the sweep's time.
_ERROR = """[=] {
  const float rounded = float(truth);
  const int exponent = ok::maximum(ok::exponent_of(size), -126);
  const T error = ok::abs(found - truth) * ok::power_of_two<T>(23 - ok::minimum(exponent, 127));
  const bool same_sign = ok::copysign(1.0, found) == ok::copysign(1.0, truth);
  const bool is_close = same_sign & (found == found) & ((size != 0) | (found == 0));
  if (rounded != rounded) return found != found ? 0 : ok::infinity<T>;
  if (ok::isinf(rounded)) return found == rounded ? 0 : ok::infinity<T>;
  return is_close ? error : ok::infinity<T>;
}()"""


def true_values(name, inputs):
    x, *others = (torch.from_numpy(each).double() for each in inputs)
    # PyTorch's gelu cancels, in float64 too, and its fmod is NaN where the quotient overflows.
    if name == "gelu":
        return (x * torch.special.erfc(x * -(0.5**0.5)) / 2).numpy()
    if name == "gelu_tanh":
        return (x * torch.sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))).numpy()
    if name == "fmod":
        return np.fmod(x.numpy(), others[0].numpy())
    return getattr(torch.ops.aten, name)(x, *others).numpy()


def found_values(name, inputs):
    tensors = map(ok.from_numpy, inputs)
    if name == "gelu_tanh":
        return ok.ops.aten.gelu(*tensors, approximate="tanh").numpy()
    return getattr(ok.ops.aten, name)(*tensors).numpy()


def every_float(stride):
    steps = np.arange(BLOCK, dtype=np.uint32) * np.uint32(stride)
    for start in range(0, 1 << 32, BLOCK * stride):
        yield [(steps + np.uint32(start)).view(np.float32)]


def random_pairs(count):
    """Any bits at all, everyday sizes, and exponents that take a power across the whole range."""
    rng = np.random.default_rng(0)
    for _ in range(0, count, 3 * BLOCK):
        bits = rng.integers(0, 1 << 32, (2, BLOCK), dtype=np.uint32).view(np.float32)
        everyday = rng.standard_normal((2, BLOCK), dtype=np.float32) * 4
        base = np.abs(everyday[0])
        reach = rng.uniform(-105, 90, BLOCK) / np.log(base)
        yield from (list(bits), list(everyday), [base, reach.astype(np.float32)])


def worst(name, blocks):
    """The largest error, and the arguments that give it."""
    largest, arguments = -1.0, []
    for inputs in blocks:
        truth = size = true_values(name, inputs)
        if name.startswith("gelu"):  # see docs/cpu.md
            size = np.maximum(np.abs(truth), np.abs(inputs[0]) / 2)
        found = found_values(name, inputs)
        errors = ok.ops.accuracy.error(*map(ok.from_numpy, (found, truth, size))).numpy()
        if errors.max() > largest:
            largest, arguments = errors.max(), [x[errors.argmax()] for x in inputs]
    return largest, arguments


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all")
    parser.add_argument("--stride", type=int, default=1)
    parser.add_argument("--pairs", type=int, default=10**8)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in UNARY + BINARY]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(UNARY + BINARY)}")
    if not (1 <= options.stride <= 1 << 16 and options.pairs >= 1):
        parser.error("--stride must be from 1 to 65536, and --pairs at least 1")
    ok.cpu.set_num_threads(1)  # the blocks are small enough to stay in one core's cache
    torch.set_num_threads(1)
    library = ok.Library("accuracy")
    schema = "error(Tensor found, Tensor truth, Tensor size) -> Tensor"
    pointwise(library, schema, PROMOTE, numpy=None, c=_ERROR)
    print(markdown_table(["Function", "Largest error (ULP)", "At"], []))
    holds = True
    for name in options.names or UNARY + BINARY:
        blocks = random_pairs(options.pairs) if name in BINARY else every_float(options.stride)
        with ok.kernel_library("optimized"), np.errstate(all="ignore"):
            error, arguments = worst(name, blocks)
        print(f"| `{name}` | {error:.3f} | {', '.join(map(str, arguments))} |", flush=True)
        holds &= error <= BOUND
    raise SystemExit(0 if holds else 1)


if __name__ == "__main__":
    main()
