"""Making one aten call in opkit and in PyTorch, and comparing all that can be observed.

    Oracle(torch).check("add.Tensor", x, y, alpha=2)

Arguments are opkit's. Each form of the call gets its own copy of their memory.
"""

import contextlib
import warnings

import numpy as np

import opkit as ok
from opkit.core import dtypes
from opkit.core.storage import Storage
from opkit.testing import assert_close, assert_equal

_FORMATS = {"contiguous": "contiguous_format", "preserve": "preserve_format"}
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, OverflowError)


def each_tensor(function, value, kind=ok.Tensor):
    """`value` with `function` applied to the tensors in it, at any depth."""
    if isinstance(value, list | tuple):
        return type(value)(each_tensor(function, item, kind) for item in value)
    if isinstance(value, dict):
        return {name: each_tensor(function, item, kind) for name, item in value.items()}
    return function(value) if isinstance(value, kind) else value


def duplicate(x, device="cpu"):
    """The same view of a copy of the whole storage."""
    storage = ok.empty(x.storage.nbytes, "uint8", device).storage
    if device != "meta":
        storage.device.memory.write(storage.buffer, x.storage.numpy())
    return ok.Tensor(x.descriptor, storage, x.offset, "static")


def _results(value):
    return list(value) if isinstance(value, list | tuple) else [value]


class Oracle:
    """`ulps` is how far a float may be from PyTorch's; with 0, even the sign of a zero counts."""

    def __init__(self, torch, ulps=0, atol=0.0):
        self.torch, self.ulps, self.atol = torch, ulps, atol

    def to_torch(self, x):
        """A copy with the same strides and offset. PyTorch has no negative ones, so they flip."""
        torch = self.torch
        flipped = [axis for axis, stride in enumerate(x.strides) if stride < 0]
        memory = torch.tensor(x.storage.numpy(x.dtype).view(np.uint8))
        dtype = getattr(torch, x.dtype.name)
        memory = memory.view(dtype) if len(memory) else torch.empty(0, dtype=dtype)
        offset = x.offset + x.descriptor.lowest_offset
        view = memory.as_strided(x.shape, [abs(stride) for stride in x.strides], offset)
        return view.flip(flipped) if flipped else view

    def from_torch(self, t):
        """A copy with the same strides and offset."""
        memory = self.torch.empty(0, dtype=self.torch.uint8).set_(t.untyped_storage())
        data = memory.numpy().copy()
        descriptor = ok.TensorDescriptor(str(t.dtype), t.shape, strides=t.stride())
        storage = Storage(ok.empty(0).storage.device, data, len(data))
        return ok.Tensor(descriptor, storage, t.storage_offset(), "static")

    def torch_op(self, name):
        base, _, overload = name.removeprefix("aten::").partition(".")
        return getattr(getattr(self.torch.ops.aten, base), overload or "default")

    def check(self, name, *args, **kwargs):
        """Compare the call, then its Meta, `out=` and in-place forms. None if both refuse it."""
        op = ok.find_op(f"aten::{name}")
        results = self.check_overload(op, *args, **kwargs)
        if results is None:
            return None
        for sibling in siblings(op):
            taken = {argument.name for argument in sibling.schema.arguments}
            options = {key: value for key, value in kwargs.items() if key in taken}
            if outs := out_names(sibling):
                options |= {n: ok.empty(0, r.dtype) for n, r in zip(outs, results, strict=True)}
            self.check_overload(sibling, *args, **options)
        return results

    def check_overload(self, op, /, *args, **kwargs):
        """Compare one overload, on the CPU and on meta. Returns its results, as a list."""
        with _noting(op, args, kwargs):
            expected = self.run_torch(op, args, kwargs)
            if isinstance(expected, Exception):
                return _must_refuse(op, args, kwargs, expected)
            actual = run_on("cpu", op, args, kwargs)
            self.compare(actual, expected, strides=self._strides_count(op, args, kwargs))
            on_meta = run_on("meta", op, args, kwargs)
            for predicted, found in zip(on_meta, actual, strict=True):
                _assert_predicts(predicted, found)
            return actual

    def compare(self, actual, expected, strides=True):
        """Lists of opkit tensors: dtypes, shapes, the strides that matter, and values."""
        for a, b in zip(actual, expected, strict=True):
            if b.dtype not in dtypes.FLOATS or not (self.ulps or self.atol):
                assert_equal(a, b, check_strides=strides)
                zeros = b.numpy() == 0
                assert (np.signbit(a.numpy()) == np.signbit(b.numpy()))[zeros].all(), "sign of 0"
            else:
                info = self.torch.finfo(getattr(self.torch, b.dtype.name))
                rtol = self.ulps * info.eps
                atol = self.atol + rtol * info.smallest_normal
                assert_close(a, b, rtol=rtol, atol=atol, check_strides=strides)

    def _strides_count(self, op, args, kwargs):
        # The overloads that PyTorch generates pick strides by accident: a resized `out` is always
        # contiguous, and `copy` even keeps gaps. opkit's are those of the result, and dense.
        by_accident = self.torch.Tag.generated in self.torch_op(op.name).tags
        return not (by_accident or op.name == "aten::copy" or _has_negative_strides([args, kwargs]))

    def run_torch(self, op, args, kwargs):
        schema = op.schema.arguments
        kinds = {argument.name: argument.type.leaf.kind for argument in schema}
        args = [self._argument(v, kinds[a.name]) for a, v in zip(schema, args, strict=False)]
        kwargs = {name: self._argument(value, kinds[name]) for name, value in kwargs.items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                found = self.torch_op(op.name)(*args, **kwargs)
        except _REFUSALS as error:
            return error
        return each_tensor(self.from_torch, _results(found), self.torch.Tensor)

    def _argument(self, value, kind):
        if value is not None and kind == "ScalarType":
            return getattr(self.torch, dtypes.as_dtype(value).name)
        if value is not None and kind in ("MemoryFormat", "Layout"):
            return getattr(self.torch, _FORMATS.get(value, value))
        return each_tensor(self.to_torch, value)


def _assert_predicts(on_meta, actual):
    """On meta, a length that depends on data is a symbol."""
    if not on_meta.descriptor.is_symbolic:
        assert on_meta.descriptor == actual.descriptor
    pairs = zip(on_meta.shape, actual.shape, strict=True)
    assert all(a == b for a, b in pairs if isinstance(a, int))
    assert on_meta.dtype == actual.dtype


def out_names(op):
    return [a.name for a in op.schema.arguments if a.type.is_written and a.kwarg_only]


def aten_operators():
    """Every overload that opkit has."""
    return [
        getattr(packet, overload)
        for packet in (getattr(ok.ops.aten, name) for name in dir(ok.ops.aten))
        for overload in dir(packet)
    ]


def siblings(op):
    """The `out=` and in-place overloads that are derived from the same definition."""
    definition = op.definition
    base = op.schema.name.removeprefix("aten::")
    packets = [getattr(ok.ops.aten, name, ()) for name in (base, f"{base}_")]
    others = [getattr(packet, name) for packet in packets if packet != () for name in dir(packet)]
    return [
        other
        for other in others
        if definition and other is not op
        if other.definition is definition
    ]


def run_on(device, op, args, kwargs):
    """The results as a list, from a call on copies of the tensors."""

    def fresh(x):
        is_blank = x.dynamism == "unbound" and x.shape == (0,)
        return ok.empty(0, x.dtype, device) if is_blank else duplicate(x, device)

    place = op.binder.places.get("device")
    if device != "cpu" and place is not None and place < len(args):
        args = (*args[:place], device, *args[place + 1 :])
    elif device != "cpu" and place is not None:
        kwargs = kwargs | {"device": device}
    return _results(op(*each_tensor(fresh, args), **each_tensor(fresh, kwargs)))


def _must_refuse(op, args, kwargs, refusal):
    with contextlib.suppress(ok.OpkitError):
        run_on("cpu", op, args, kwargs)
        raise AssertionError(f"opkit takes what PyTorch refuses: {str(refusal)[:200]}")


def _has_negative_strides(value):
    strides = []
    each_tensor(lambda x: strides.extend(x.strides), value)
    return any(stride < 0 for stride in strides)


@contextlib.contextmanager
def _noting(op, args, kwargs):
    try:
        yield
    except Exception as error:
        shown = each_tensor(lambda x: f"{x.dtype}{list(x.shape)}/{list(x.strides)}", [args, kwargs])
        error.add_note(f"in {op.name} with {shown}")
        raise
