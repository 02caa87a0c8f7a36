"""Common operators on float32 matrices, as opkit, NumPy and PyTorch each spell them.

All three read the same memory and write the same `out`, so none has better pages. PyTorch is called
as `torch.add(a, b, out=out)`, which is quicker than `torch.ops.aten.add.out`.
"""

import functools

import numpy as np
import torch
from timing import best_times

import opkit as ok

# The calls of opkit, NumPy and PyTorch; None where NumPy has no such function. Each gets
# `out=out` too, unless it names `out`. `a` and `b` are normally distributed, `p` is positive, `t`
# is transposed, `row` has one axis, `mask` is random, and `odd` holds some infinities and NaNs.
CALLS = {
    "add": ("add.out(a, b)", "add(a, b)", "add(a, b)"),
    "add a row": ("add.out(a, row)", "add(a, row)", "add(a, row)"),
    "add transposed": ("add.out(a, t)", "add(a, t)", "add(a, t)"),
    "mul": ("mul.out(a, b)", "multiply(a, b)", "mul(a, b)"),
    "mul by a number": ("mul.out(a, 0.3)", "multiply(a, 0.3)", "mul(a, 0.3)"),
    "div": ("div.out(a, p)", "divide(a, p)", "div(a, p)"),
    "neg": ("neg.out(a)", "negative(a)", "neg(a)"),
    "abs": ("abs.out(a)", "abs(a)", "abs(a)"),
    "maximum": ("maximum.out(a, b)", "maximum(a, b)", "maximum(a, b)"),
    "relu": ("relu.out(a)", "maximum(a, 0)", "clamp_min(a, 0)"),
    "clamp": ("clamp.out(a, -1., 1.)", "clip(a, -1, 1)", "clamp(a, -1, 1)"),
    "gt": ("gt.Tensor_out(a, b)", "greater(a, b)", "gt(a, b)"),
    "where": ("where.self_out(mask, a, b)", None, "where(mask, a, b)"),
    "isinf": ("isinf.out(odd)", "isinf(odd)", "ops.aten.isinf.out(odd)"),
    "sqrt": ("sqrt.out(p)", "sqrt(p)", "sqrt(p)"),
    "pow": ("pow.Tensor_Tensor_out(p, b)", "power(p, b)", "pow(p, b)"),
    "exp": ("exp.out(a)", "exp(a)", "exp(a)"),
    "log": ("log.out(p)", "log(p)", "log(p)"),
    "sin": ("sin.out(a)", "sin(a)", "sin(a)"),
    "tanh": ("tanh.out(a)", "tanh(a)", "tanh(a)"),
    "sigmoid": ("sigmoid.out(a)", None, "sigmoid(a)"),
    "gelu": ("gelu.out(a)", None, "_C._nn.gelu(a)"),
    "sum": ("sum.IntList_out(a, [0, 1])", "sum(a)", "sum(a, (0, 1))"),
    "mean of rows": ("mean.out(a, [1])", "mean(a, 1)", "mean(a, 1)"),
    "sum of columns": ("sum.IntList_out(a, [0])", "sum(a, 0)", "sum(a, 0)"),
    "amax of rows": ("amax.out(a, [1])", "max(a, 1)", "amax(a, 1)"),
    "argmax of rows": ("argmax.out(a, 1)", "argmax(a, 1)", "argmax(a, 1)"),
    "softmax": ("_softmax.out(a, 1, False)", None, "_softmax(a, 1, False)"),
    "copy": ("copy_.default(out, a)", "copyto(out, a)", "Tensor.copy_(out, a)"),
    "transpose": ("copy_.default(out, t)", "copyto(out, t)", "Tensor.copy_(out, t)"),
}
_MODULES = {"opkit": "ok.ops.aten", "NumPy": "np", "PyTorch": "torch"}
_WRAPPERS = {"opkit": ok.from_numpy, "NumPy": np.asarray, "PyTorch": torch.from_numpy}
_memory = functools.cache(np.empty)  # operators whose results are alike share one
_FOLDED = {"sum": (0, 1), "sum of columns": (0,)}


def operands(shape):
    """They are the same for every operator, so they are made once for each shape."""
    random = np.random.default_rng(0)
    a, b, t = (random.standard_normal(shape, np.float32) for _ in range(3))
    odd = a.copy()
    odd.flat[::1001], odd.flat[1::1003], odd.flat[2::1005] = np.inf, -np.inf, np.nan
    arrays = {"a": a, "b": b, "p": np.abs(b) + 0.01, "odd": odd, "mask": t > 0}
    return arrays | {"row": b[0].copy(), "t": t.reshape(shape[::-1]).T}


def _call(rival, text, arrays):
    """The function is looked up once, here, as a hot loop would."""
    function, _, arguments = text.partition("(")
    names = {name: _WRAPPERS[rival](array) for name, array in arrays.items()}
    names["function"] = eval(f"{_MODULES[rival]}.{function}")
    if not arguments.startswith("out"):
        arguments = f"{arguments[:-1]}, out=out)"
    return eval(f"lambda: function({arguments}", names)


def _out(name, shape):
    axes = _FOLDED.get(name, (1,) if name.endswith("of rows") else ())
    dtype = {"gt": bool, "isinf": bool, "argmax of rows": np.int64}.get(name, np.float32)
    return _memory(tuple(length for axis, length in enumerate(shape) if axis not in axes), dtype)


def _truth(name, arrays, out):
    """PyTorch's answer in float64."""
    wide = {k: v.astype(np.float64) if v.dtype == np.float32 else v for k, v in arrays.items()}
    wide["out"] = np.empty(out.shape, np.float64 if out.dtype == np.float32 else out.dtype)
    _call("PyTorch", CALLS[name][2], wide)()
    return wide["out"]


def _check(name, call, out, truth, shape):
    # Terms of about 1 cancel in a sum, so its error does not shrink with the result.
    terms = shape[0] * shape[1] / out.size
    scale = terms**0.5 / (shape[1] if name in ("softmax", "mean of rows") else 1)
    out[...] = np.logical_not(truth) if out.dtype == bool else -12345
    call()
    if not np.allclose(out, truth, rtol=1e-6, atol=1e-6 * scale):
        raise SystemExit(f"opkit got {name} wrong at shape {shape}.")


def measure(arrays, rounds, names=CALLS):
    """For each operator, each library's best time in seconds. A wrong result ends the run.

    A round goes through all the operators, so that one busy spell cannot spoil all rounds of one.
    """
    shape, calls = arrays["a"].shape, {}
    outs = {name: _out(name, shape) for name in names}
    for name, out in outs.items():
        for rival, text in zip(_MODULES, CALLS[name], strict=True):
            if text:
                calls[name, rival] = _call(rival, text, arrays | {"out": out})
    best = best_times(calls, rounds)
    for name, out in outs.items():
        _check(name, calls[name, "opkit"], out, _truth(name, arrays, out), shape)
    return {name: {r: best[name, r] for r in _MODULES if (name, r) in best} for name in names}
