"""Recording the aten calls that PyTorch's operator samples make, and replaying them on opkit."""

import contextlib
import difflib
import functools
import os
import pickle
import random
import re
import subprocess
import sys
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from oracle import Oracle, duplicate, each_tensor, out_names, run_on, siblings

import opkit as ok
from opkit.core import dtypes

DTYPES = [dtype.name for dtype in dtypes.REAL]
# How many of one operator's samples are run in a dtype, and how many of one overload's calls kept.
MOST = dict.fromkeys(DTYPES, 12) | {"float32": 150}
MOST_BYTES = 1 << 20
NEEDS_A_GPU = "jiterator"  # of all the samples, only these cannot run
# torch.testing.assert_close's defaults.
TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}


class Call(NamedTuple):
    """With opkit's tensors and names as its arguments."""

    name: str
    args: tuple
    kwargs: dict

    def __str__(self):
        shown = each_tensor(lambda x: f"{x.dtype}{list(x.shape)}/{list(x.strides)}", self[1:])
        return f"{self.name}{shown}"


class Foreign(Exception):
    """An argument that opkit has no form of, such as a sparse or a complex tensor."""


def _ours(oracle, value):
    torch = oracle.torch
    if isinstance(value, list | tuple):
        return [_ours(oracle, item) for item in value]
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided
        if not (is_plain and value.is_cpu) or value.is_neg() or value.is_nested:
            raise Foreign
        _ours(oracle, value.dtype)
        if value.untyped_storage().nbytes() > MOST_BYTES or value._is_zerotensor():
            raise Foreign
        return oracle.from_torch(value.detach())
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.device):
        name = str(value).removeprefix("torch.").removesuffix("_format")
        if isinstance(value, torch.memory_format) or name in (*DTYPES, "strided", "cpu"):
            return name
    elif isinstance(value, bool | int | float | str | None):
        return value
    raise Foreign


def _recorder(oracle, calls, faults):
    from torch.utils._python_dispatch import TorchDispatchMode

    def note(func, args, kwargs):
        name = func.name().removeprefix("aten::")
        if ok.find_op(f"aten::{name}") and not any(a.is_out for a in func._schema.arguments):
            options = {key: _ours(oracle, value) for key, value in kwargs.items()}
            call = Call(name, tuple(_ours(oracle, args)), options)
            calls.setdefault(str(call), call)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            try:
                with contextlib.suppress(Foreign):
                    note(func, args, kwargs or {})
            except Exception as error:  # raised from here, it would pass for PyTorch's refusal
                faults.append(f"recording {func}: {error!r}")
            return func(*args, **kwargs or {})

    return Recorder()


def _samples(torch, info, dtype):
    """Each of an OpInfo's samples, and whether it is a bad one, which PyTorch must refuse.

    Only float32 has the bad ones, and asks for gradients.
    """
    if dtype not in info.supported_dtypes("cpu"):
        return
    is_main = dtype == torch.float32
    # Not through OpInfo's own methods, which inspect the whole call stack each time.
    for sample in info.sample_inputs_func(info, "cpu", dtype, is_main and info.supports_autograd):
        yield sample, False
    if is_main and info.error_inputs_func:
        yield from ((bad.sample_input, True) for bad in info.error_inputs_func(info, "cpu"))


def _run(torch, info, sample):
    """Forward, and backward from the first result."""
    result = info.op(sample.input, *sample.args, **sample.kwargs)
    first = result[0] if isinstance(result, tuple | list) and result else result
    if isinstance(first, torch.Tensor) and first.requires_grad:
        first.backward(first.detach())


def record():
    """The distinct calls of each overload that opkit has.

    A process of its own records them. Some samples come in the order of a set, and their random
    values depend on the processor's vector instructions.
    """
    settings = {"PYTHONHASHSEED": "0", "ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "calls.pickle")
        command = [sys.executable, "-W", "ignore", __file__, file]
        subprocess.run(command, env=os.environ | settings, check=True)
        found = pickle.loads(file.read_bytes())
    return {name: [Call(*call) for call in calls] for name, calls in found.items()}


def _record_into(file):
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    # Some samples pass on the result of torch.empty, which this fills.
    torch.use_deterministic_algorithms(True, warn_only=True)
    oracle, found, faults = Oracle(torch), defaultdict(list), []
    for dtype in DTYPES:
        calls = {}
        for info in (info for info in op_db if not info.name.startswith(NEEDS_A_GPU)):
            torch.manual_seed(0)
            random.seed(0)
            np.random.seed(0)  # noqa: NPY002 - the samples draw from the global generator
            samples = [*_samples(torch, info, getattr(torch, dtype))]
            for sample, is_bad in _some(samples, MOST[dtype]):
                try:
                    with _recorder(oracle, calls, faults):
                        _run(torch, info, sample)
                except Exception as error:
                    if not is_bad:  # a bad one is recorded too: opkit must refuse it as well
                        faults.append(f"a sample of {info.full_name} in {dtype}: {error!r}")
        for name in sorted({call.name for call in calls.values()}):
            found[name] += _some([tuple(c) for c in calls.values() if c.name == name], MOST[dtype])
    if faults:
        sys.exit("\n".join(faults))
    file.write_bytes(pickle.dumps(dict(found)))


def _some(items, most):
    return random.Random(0).sample(items, min(len(items), most))


def with_copies(calls):
    """PyTorch seldom calls a view's `_copy` operator, but it takes the view's own arguments."""
    extended = defaultdict(list, {name: list(group) for name, group in calls.items()})
    for name, group in calls.items():
        base, dot, overload = name.partition(".")
        copy = f"{base}_copy{dot}{overload}"
        if ok.find_op(f"aten::{copy}"):
            extended[copy] += [call._replace(name=copy) for call in group]
    return dict(extended)


def disagreement(oracle, call, device="cpu"):
    """How opkit differs from PyTorch on the call, its `out=` form or its Meta form; else None."""
    op = ok.find_op(f"aten::{call.name}")
    expected = oracle.run_torch(op, call.args, call.kwargs)
    try:
        actual = run_on(device, op, call.args, call.kwargs)
    except ok.OpkitError as error:
        return None if isinstance(expected, Exception) else f"refused: {error}"
    if isinstance(expected, Exception):
        return f"accepted, where PyTorch says: {str(expected)[:200]}"
    has_values = not _is_arbitrary(oracle, op)
    compare = functools.partial(_difference, oracle, op, expected)
    if found := compare(actual, has_values):
        return found
    if found := compare(run_on("meta", op, call.args, call.kwargs), False):
        return f"on meta, {found}"
    for sibling in filter(out_names, () if op.schema.is_mutable else siblings(op)):
        if found := compare(_through_out(sibling, call, actual, device), has_values):
            return f"through out=, {found}"
    return None


def _is_arbitrary(oracle, op):
    tags = oracle.torch_op(op.name).tags
    return oracle.torch.Tag.nondeterministic_seeded in tags or op.name.startswith("aten::empty")


def _through_out(op, call, results, device):
    """Into tensors of the right shape, that start out with other values."""
    outs = [ok.empty(0) if r is None else ok.empty(r.shape, r.dtype).fill_(7) for r in results]
    outs = [out.to(device) for out in outs]
    names, taken = out_names(op), {argument.name for argument in op.schema.arguments}
    moved = functools.partial(duplicate, device=device)
    options = {key: each_tensor(moved, v) for key, v in call.kwargs.items() if key in taken}
    options |= dict(zip(names, outs if op.schema.returns else [outs], strict=True))
    op(*each_tensor(moved, call.args), **options)
    return [None if result is None else out for result, out in zip(results, outs, strict=True)]


def _difference(oracle, op, expected, actual, has_values):
    if [x is None for x in actual] != [x is None for x in expected]:
        return f"results: {len(actual)} against PyTorch's {len(expected)}, or others are None"
    is_pointwise = oracle.torch.Tag.pointwise in oracle.torch_op(op.name).tags
    for found, wanted in zip(filter(_given, actual), filter(_given, expected), strict=True):
        if found.dtype != wanted.dtype:
            return f"dtype: {found.dtype} against PyTorch's {wanted.dtype}"
        # On meta, a length that depends on data is a symbol.
        pairs = zip(found.shape, wanted.shape, strict=False)
        if found.ndim != wanted.ndim or any(isinstance(a, int) and a != b for a, b in pairs):
            return f"shape: {found.shape} against PyTorch's {wanted.shape}"
        if has_values and (problem := _values(found.numpy(), wanted.numpy(), is_pointwise)):
            return problem
    return None


def _given(value):
    return value is not None


@np.errstate(invalid="ignore")  # comparing a signalling NaN would warn
def _values(found, wanted, is_pointwise):
    """A sum may cancel, so unless the operator is pointwise, errors count against the largest."""
    same = found == wanted
    if wanted.dtype in dtypes.FLOATS:
        rtol, atol = TOLERANCES[wanted.dtype.name]
        found, wanted = found.astype(np.float64), wanted.astype(np.float64)
        scale = 0 if is_pointwise else np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        same = np.isclose(found, wanted, rtol, max(atol, rtol * scale), equal_nan=True)
    if np.all(same):
        return None
    first = tuple(np.argwhere(~np.asarray(same))[0].tolist())
    return f"values: {found[first]} against PyTorch's {wanted[first]} at {list(first)}"


def both_results(oracle, call):
    op = ok.find_op(f"aten::{call.name}")
    found = run_on("cpu", op, call.args, call.kwargs), oracle.run_torch(op, call.args, call.kwargs)
    return [[x.numpy().astype(np.float64) for x in results] for results in found]


def is_another_order_of_ties(oracle, call):
    """The same values, and indices that do lead to them."""
    (values, indices), (theirs, _) = both_results(oracle, call)
    dim = call.args[2] if len(call.args) > 2 else -1
    picked = np.take_along_axis(call.args[0].numpy(), indices.astype(int), dim).astype(np.float64)
    return np.array_equal(np.sort(values, dim), np.sort(theirs, dim)) and (picked == values).all()


def is_pytorchs_rounding(oracle, call):
    """In 16 bits, and opkit is at least as near as PyTorch to what PyTorch gives in float64."""
    if call.args[0].dtype.itemsize != 2:
        return False
    wide = [x.to("float64") if isinstance(x, ok.Tensor) else x for x in call.args]
    truth = both_results(oracle, call._replace(args=wide))[1][0]
    (ours, *_), (theirs, *_) = both_results(oracle, call)
    differs = ours != theirs
    return np.abs(ours - truth)[differs].sum() <= np.abs(theirs - truth)[differs].sum()


# Each is explained in docs/differences.md.
KNOWN_KINDS = {
    "topk": is_another_order_of_ties,
    "add.Tensor": is_pytorchs_rounding,
    "sub.Tensor": is_pytorchs_rounding,
    "floor_divide": is_pytorchs_rounding,
    "native_layer_norm": is_pytorchs_rounding,
}


def is_explained(oracle, call, why):
    kind = KNOWN_KINDS.get(call.name)
    return why.startswith("values") and kind is not None and kind(oracle, call)


def outline(call):
    """The call without its fractions, whose last digits may depend on the machine."""
    return re.sub(r"-?\d+\.\d{5,}(e-?\d+)?", "float", str(call))


def summary(calls):
    """A line for each overload: how many calls it has, and a checksum of their outlines."""
    groups = defaultdict(list)
    for call in calls:
        groups[call.name].append(outline(call))
    return [
        f"{name} {len(group)} {zlib.crc32(repr(sorted(group)).encode()):08x}"
        for name, group in sorted(groups.items())
    ]


def assert_pinned(name, lines):
    """Compare with a file in replay/. With OPKIT_WRITE_PINS=1, write that file first."""
    file = Path(__file__).parent / "replay" / name
    if os.environ.get("OPKIT_WRITE_PINS"):
        file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    changes = "\n".join(
        difflib.unified_diff(file.read_text(encoding="utf-8").splitlines(), lines, n=0, lineterm="")
    )
    assert not changes, f"{name} has changed. If that is meant, set OPKIT_WRITE_PINS=1.\n{changes}"


if __name__ == "__main__":
    _record_into(Path(sys.argv[1]))
