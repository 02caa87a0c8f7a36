"""Recording the aten calls that PyTorch's operator samples make, and replaying them on opkit.

The tests replay them all. To record and replay only the samples of some of PyTorch's OpInfos, named
without `nn.functional.` or the like, and to print each disagreement:

    python tests/support/opinfo.py flatten linear "conv.d" [--device sim] [--library optimized]
"""

import argparse
import contextlib
import difflib
import functools
import gc
import os
import pickle
import random
import re
import subprocess
import sys
import tempfile
import zlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from oracle import Oracle, aten_operators, duplicate, each_tensor, out_names, run_on, siblings

import opkit as ok
from opkit.core import dtypes
from opkit.dispatch.binding import Binder
from opkit.kernels.patterns.alias import Alias

DTYPES = [dtype.name for dtype in dtypes.REAL]
# How many of one operator's samples are run in a dtype, and how many of one overload's calls kept.
MOST = dict.fromkeys(DTYPES, 12) | {"float32": 150}
# The same for an operator that PyTorch writes over others, whose own calls are recorded as well.
MOST_OF_A_COMPOSITE = dict.fromkeys(DTYPES, 4) | {"float32": 60}
MOST_BORROWED = 10  # calls for an overload that has none of its own
PINS = Path(__file__).parent / "replay"
MOST_BYTES = 1 << 20
NEEDS_A_GPU = "jiterator"  # of all the samples, only these cannot run
# Its data decide how many results there are, so PyTorch has no Meta form of it either.
NEEDS_DATA = {"tensor_split.tensor_indices_or_sections"}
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
    is_borrowed: bool = False  # from another overload

    def __str__(self):
        shown = each_tensor(lambda x: f"{x.dtype}{list(x.shape)}/{list(x.strides)}", self[1:3])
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


def _likeness(torch, value):
    """All that `str(Call)` would show of an argument, found without copying a tensor."""
    if isinstance(value, list | tuple):
        return [_likeness(torch, item) for item in value]
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
        return value.dtype, value.shape, value.stride()
    return type(value) if isinstance(value, torch.Tensor) else value


@functools.cache
def _name_if_ours(func):
    is_ours = ok.find_op(func.name()) and not any(a.is_out for a in func._schema.arguments)
    return func.name().removeprefix("aten::") if is_ours else None


@functools.cache
def _is_composite(func):
    """Whether PyTorch replaces it with other operators on its way through autograd."""
    keys = "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU"
    return [func.has_kernel_for_dispatch_key(key) for key in keys] == [True, False, False]


def _recorder(oracle, calls, faults, only_composites=False):
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = set()

    def note(func, args, kwargs):
        name = _name_if_ours(func)
        if not name or (only_composites and not _is_composite(func)):
            return
        key = repr((name, [*kwargs], _likeness(oracle.torch, [*args, *kwargs.values()])))
        if key not in seen:
            options = {key: _ours(oracle, value) for key, value in kwargs.items()}
            call = Call(name, tuple(_ours(oracle, args)), options)
            calls.setdefault(str(call), call)
            seen.add(key)

    class Recorder(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):
            return False  # or each call would pay for hiding from a compiler that is not running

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


def _run_without_autograd(torch, info, sample):
    """A mode sits below autograd, so only in this way does it see a composite operator whole."""
    with torch.inference_mode():
        info.op(sample.input, *sample.args, **sample.kwargs)


def record(*infos):
    """The distinct calls of each overload that opkit has, from the named OpInfos or from all.

    A process of its own records them. Some samples come in the order of a set, and their random
    values depend on the processor's vector instructions.
    """
    settings = {"PYTHONHASHSEED": "0", "ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "calls.pickle")
        command = [sys.executable, "-W", "ignore", __file__, "--record", file, *infos]
        subprocess.run(command, env=os.environ | settings, check=True)
        found = pickle.loads(file.read_bytes())
    return {name: [Call(*call) for call in calls] for name, calls in found.items()}


def _record_into(file, names):
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    gc.disable()  # nearly all that is made here is kept
    # Some samples pass on the result of torch.empty, which this fills.
    torch.use_deterministic_algorithms(True, warn_only=True)
    oracle, found, faults = Oracle(torch), defaultdict(list), []
    wanted = re.compile(f"(?!{NEEDS_A_GPU})(.*\\.)?({'|'.join(names) or '.*'})")
    infos = [info for info in op_db if wanted.fullmatch(info.name)]
    for dtype in DTYPES:
        basic, whole = {}, {}
        passes = [
            (_run, _recorder(oracle, basic, faults), MOST[dtype]),
            (
                _run_without_autograd,
                _recorder(oracle, whole, faults, True),
                MOST_OF_A_COMPOSITE[dtype],
            ),
        ]
        for info in infos:
            torch.manual_seed(0)
            random.seed(0)
            np.random.seed(0)  # noqa: NPY002 - the samples draw from the global generator
            samples = [*_samples(torch, info, getattr(torch, dtype))]
            for run, recorder, most in passes:
                with recorder:
                    faults += _failures(torch, info, run, _some(samples, most), dtype)
        for calls, most in ((basic, MOST[dtype]), (whole, MOST_OF_A_COMPOSITE[dtype])):
            for name, group in sorted(by_name(calls.values()).items()):
                found[name] += map(tuple, _some(group, most))
    if faults:
        sys.exit("\n".join(faults))
    file.write_bytes(pickle.dumps(dict(found)))


def _failures(torch, info, run, samples, dtype):
    for sample, is_bad in samples:
        try:
            run(torch, info, sample)
        except Exception as error:
            if not is_bad:  # a bad one is recorded too: opkit must refuse it as well
                yield f"a sample of {info.full_name} in {dtype}: {error!r}"


def by_name(calls):
    groups = defaultdict(list)
    for call in calls:
        groups[call.name].append(call)
    return groups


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


def _number(value):
    """The first element, as a Python number. An IndexError says that there is none."""
    return value.numpy().flat[:1].tolist()[0] if isinstance(value, ok.Tensor) else value


def _numbers_at(*places):
    return lambda *args: tuple(_number(x) if i in places else x for i, x in enumerate(args))


def _same(*args):
    return args


# PyTorch's samples never reach these overloads. Each names a neighbour, and adapts its arguments.
NEIGHBOURS = {
    **{
        f"{name}.Scalar": (f"{name}.Tensor", _numbers_at(1))
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "fmod")
    },
    "bitwise_left_shift.Tensor_Scalar": ("bitwise_left_shift.Tensor", _numbers_at(1)),
    "bitwise_right_shift.Tensor_Scalar": ("bitwise_right_shift.Tensor", _numbers_at(1)),
    "div.Scalar_mode": ("div.Tensor_mode", _numbers_at(1)),
    "bucketize.Scalar": ("bucketize.Tensor", _numbers_at(0)),
    "isin.Scalar_Tensor": ("isin.Tensor_Tensor", _numbers_at(0)),
    "isin.Tensor_Scalar": ("isin.Tensor_Tensor", _numbers_at(1)),
    "xlogy.Scalar_Self": ("xlogy.Tensor", _numbers_at(0)),
    "xlogy.Scalar_Other": ("xlogy.Tensor", _numbers_at(1)),
    "normal.float_Tensor": ("normal.Tensor_Tensor", _numbers_at(0)),
    "where.Scalar": ("where.self", _numbers_at(1, 2)),
    "where.ScalarSelf": ("where.self", _numbers_at(1)),
    "where.ScalarOther": ("where.self", _numbers_at(2)),
    "where": ("nonzero", _same),
    "_conj_physical": ("abs", _same),
    "zero": ("zero_", _same),
    "rand_like": ("randn_like", _same),
    "randperm": ("eye", _same),
    "swapaxes": ("transpose.int", _same),
    "swapdims": ("transpose.int", _same),
    "split.sizes": ("split_with_sizes", _same),
    "meshgrid": ("broadcast_tensors", _same),
    "type_as": ("copy_", lambda x, other, *_: (x, other)),
    "to.other": ("copy_", _same),
    "to.dtype_layout": ("_to_copy", _same),
    "view.dtype": ("copy_", lambda x, other, *_: (other, x.dtype.name)),
    "contiguous": ("clone", _same),
    "bernoulli.p": ("bernoulli", lambda x: (x, 0.5)),
    "native_dropout": ("relu", lambda x: (x, 0.5, True)),
    "bernoulli.Tensor": ("bernoulli", lambda p: (p, p)),
    "fill.Tensor": ("fill_.Scalar", lambda x, value: (x, ok.tensor(value).to(x.dtype))),
    "norm.Scalar": ("norm.ScalarOpt_dim", lambda x, p, *_: (x, p or 2)),
    "nll_loss": ("nll_loss_nd", _same),
    **{
        f"_upsample_bicubic2d_aa{form}": (f"_upsample_bilinear2d_aa{form}", _same)
        for form in ("", ".vec", "_backward")
    },
    "_native_batch_norm_legit_functional": ("_native_batch_norm_legit", _same),
    "_native_batch_norm_legit_no_training": (
        "_native_batch_norm_legit",
        lambda *args: (*args[:5], *args[6:]),
    ),
}


def _of_a_neighbour(name, calls):
    lender, change = NEIGHBOURS[name]
    for call in calls.get(lender, ()):
        with contextlib.suppress(IndexError):
            yield call._replace(args=change(*call.args))


@functools.cache
def _strict_binder(op):
    return Binder(op.schema)  # it takes no number for a Tensor


def _can_take(op, call):
    """Not a write to a tensor that overlaps itself, which opkit always refuses."""
    try:
        stack = _strict_binder(op).bind(call.args, call.kwargs)
    except ok.ArgumentError:
        return False
    return not (op.schema.is_mutable and stack[0].descriptor.overlaps_itself)


def _name(op):
    return op.name.removeprefix("aten::")


def functional_and_in_place():
    return [op for op in aten_operators() if not out_names(op)]


def with_borrowed(calls):
    """An overload with no calls takes some from a neighbour, or its functional or in-place form.

    Aliases come last, and take those of their targets.
    """
    calls, forms = dict(calls), defaultdict(list)
    for op in functional_and_in_place():
        forms[op.definition or op].append(op)

    def borrow(op, offered):
        if _name(op) not in calls and (fitting := [c for c in offered if _can_take(op, c)]):
            chosen = _some(fitting, MOST_BORROWED)
            calls[_name(op)] = [c._replace(name=_name(op), is_borrowed=True) for c in chosen]

    for name in NEIGHBOURS:
        borrow(ok.find_op(f"aten::{name}"), _of_a_neighbour(name, calls))
    for owner in sorted(forms, key=lambda owner: isinstance(owner, Alias)):
        for op in forms[owner]:
            lenders = [owner.targets[op.name]] if isinstance(owner, Alias) else forms[owner]
            borrow(op, (call for each in lenders for call in calls.get(_name(each), ())))
    return calls


def all_calls(recorded):
    return [call for calls in with_borrowed(with_copies(recorded)).values() for call in calls]


def disagreement(oracle, call, device="cpu", on_meta=True):
    """How opkit differs from PyTorch on the call, its `out=` form or its Meta form; else None."""
    op = ok.find_op(f"aten::{call.name}")
    expected, has_values = _expected(oracle, op, call)
    try:
        actual = run_on(device, op, call.args, call.kwargs)
    except ok.OpkitError as error:
        return None if isinstance(expected, Exception) else f"refused: {error}"
    if isinstance(expected, Exception):
        return f"accepted, where PyTorch says: {str(expected)[:200]}"
    if any(each.type.leaf.kind != "Tensor" for each in op.schema.returns):  # it has no other forms
        return None if actual == expected else f"values: {actual} against PyTorch's {expected}"
    compare = functools.partial(_difference, oracle, op, expected)
    if found := compare(actual, has_values):
        return found
    on_meta = on_meta and call.name not in NEEDS_DATA
    if on_meta and (found := compare(run_on("meta", op, call.args, call.kwargs), False)):
        return f"on meta, {found}"
    for sibling in _out_forms(op):
        if found := compare(_through_out(sibling, call, actual, device), has_values):
            return f"through out=, {found}"
    return None


@functools.cache
def _out_forms(op):
    return [] if op.schema.is_mutable else [*filter(out_names, siblings(op))]


def _expected(oracle, op, call):
    """PyTorch's results, and whether their values count: not if they are random or unset."""
    torch = oracle.torch
    may_draw = torch.Tag.nondeterministic_seeded in oracle.torch_op(op.name).tags
    before = may_draw and torch.get_rng_state()
    expected = oracle.run_torch(op, call.args, call.kwargs)
    drew = may_draw and not torch.equal(before, torch.get_rng_state())
    return expected, not drew and ok.Tag.uninitialized not in op.tags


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
    """The same values, and indices that do lead to them, each to another element."""
    (values, indices), (theirs, _) = both_results(oracle, call)
    op = ok.find_op(f"aten::{call.name}")
    source, dim = (
        call.args[0].numpy(),
        op.binder.bind(call.args, call.kwargs)[op.binder.places["dim"]],
    )
    if values.ndim < source.ndim:
        values, indices, theirs = (np.expand_dims(x, dim) for x in (values, indices, theirs))
    if call.name == "topk":  # it need not sort its results
        theirs = np.take_along_axis(np.sort(theirs, dim), values.argsort(dim).argsort(dim), dim)
    picked = np.take_along_axis(source, indices.astype(int), dim).astype(np.float64)
    are_distinct = np.diff(np.sort(indices, dim), axis=dim).all()
    return np.array_equal(values, theirs) and (picked == values).all() and are_distinct


def is_pytorchs_rounding(oracle, call):
    """In 16 bits, and PyTorch is the less exact."""
    return call.args[0].dtype.itemsize == 2 and is_as_near_to_float64(oracle, call)


def is_as_near_to_float64(oracle, call):
    """opkit is at least as near as PyTorch to what PyTorch gives in float64."""
    wide = each_tensor(lambda x: x.to("float64") if x.dtype in dtypes.FLOATS else x, call.args)
    truth = both_results(oracle, call._replace(args=wide))[1][0]
    (ours, *_), (theirs, *_) = both_results(oracle, call)
    differs = ours != theirs
    return np.abs(ours - truth)[differs].sum() <= np.abs(theirs - truth)[differs].sum()


# Each is explained in docs/differences.md.
KNOWN_KINDS = {
    "topk": is_another_order_of_ties,
    "sort": is_another_order_of_ties,
    "kthvalue": is_another_order_of_ties,
    "histc": is_pytorchs_rounding,
    "add.Tensor": is_pytorchs_rounding,
    "sub.Tensor": is_pytorchs_rounding,
    "floor_divide": is_pytorchs_rounding,
    "native_layer_norm": is_pytorchs_rounding,
    "nll_loss_nd": is_pytorchs_rounding,
    "binary_cross_entropy_with_logits": is_pytorchs_rounding,
    "scaled_dot_product_attention": is_as_near_to_float64,
    "convolution": is_as_near_to_float64,
    "conv3d": is_as_near_to_float64,
}


def is_explained(oracle, call, why):
    kind = KNOWN_KINDS.get(call.name)
    return why.startswith("values") and kind is not None and kind(oracle, call)


def outline(call):
    """The call without its fractions, whose last digits may depend on the machine."""
    return re.sub(r"-?\d+\.\d{5,}(e-?\d+)?", "float", str(call))


def summary(calls):
    """A line for each overload: how many calls it has, and a checksum of their outlines."""
    return [
        f"{name} {len(group)} {zlib.crc32(repr(sorted(map(outline, group))).encode()):08x}"
        for name, group in sorted(by_name(calls).items())
    ]


def pinned(name):
    return (PINS / name).read_text(encoding="utf-8").splitlines()


def assert_pinned(name, lines):
    """Compare with a file in replay/. With OPKIT_WRITE_PINS=1, write that file first."""
    if os.environ.get("OPKIT_WRITE_PINS"):
        (PINS / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    changes = "\n".join(difflib.unified_diff(pinned(name), lines, n=0, lineterm=""))
    assert not changes, f"{name} has changed. If that is meant, set OPKIT_WRITE_PINS=1.\n{changes}"


def _print_disagreements(calls, device):
    import torch

    oracle, counts = Oracle(torch), Counter()
    for call in calls:
        if (why := disagreement(oracle, call, device)) and not is_explained(oracle, call, why):
            counts[call.name] += 1
            if counts[call.name] <= 3:
                print(f"{call}\n    {why}")
    print(f"{counts.total()} of {len(calls):,} calls differ with no known reason: {dict(counts)}")


def _main():
    parser = argparse.ArgumentParser(description="Replay the samples of some OpInfos.")
    parser.add_argument("infos", nargs="*", help="regular expressions for their names")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--library", default="portable")
    parser.add_argument("--record", type=Path, help="only record the calls, into this file")
    options = parser.parse_args()
    if options.record:
        _record_into(options.record, options.infos)
        return
    with ok.kernel_library(options.library):
        _print_disagreements(all_calls(record(*options.infos)), options.device)


if __name__ == "__main__":
    _main()
