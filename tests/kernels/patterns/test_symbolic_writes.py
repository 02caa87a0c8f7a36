"""Writing to meta tensors of symbolic shape: what fits at some sizes becomes a condition."""

import pytest

import opkit as ok
from opkit.core.shape_env import ShapeEnv, recording

aten = ok.ops.aten


def meta(*shape, dynamism="unbound"):
    return ok.empty(shape, device="meta", dynamism=dynamism)


@pytest.mark.parametrize(
    ("call", "fits"),
    [
        (lambda: meta("a").add_(meta("b")), lambda a, b: b in (a, 1)),
        (lambda: meta(1, "a").mul_(meta("b", 1)), lambda a, b: b == 1),
        (lambda: aten.exp(meta("a"), out=meta("b", dynamism="static")), lambda a, b: a == b),
        (lambda: aten.exp(meta("a"), out=meta("b", dynamism="bound")), lambda a, b: a <= b),
    ],
)
def test_the_conditions_say_when_the_write_fits(call, fits):
    with recording(ShapeEnv(["a", "b"])) as shape_env:
        call()
    for a in range(4):
        for b in range(4):
            sizes = {"a": a, "b": b}
            assert all(eval(str(each), {}, sizes) for each in shape_env.conditions) == fits(a, b)


def test_in_place_keeps_the_descriptor():
    x = meta("a", 2)
    before = x.descriptor
    assert x.add_(meta("b", 1)).descriptor is before


def test_what_never_fits_is_refused():
    x = meta("a")
    with pytest.raises(ok.ShapeError, match="never resizes"):
        x.add_(meta(2, "a"))
    for dynamism in ("static", "bound"):
        with pytest.raises(ok.ShapeError, match=dynamism):
            aten.exp(meta(x.shape[0] + 1), out=meta("a", dynamism=dynamism))


def test_refusals_speak_to_the_caller():
    with pytest.raises(ok.UndecidedError, match="axis 0 goes only if a is 1"):
        meta("a", 1).squeeze()
    assert meta("a", 1).squeeze(1).ndim == 1
    with pytest.raises(ok.OpkitError, match=r"aten::contiguous: .* needs rank 4"):
        meta("a").contiguous(memory_format="channels_last")
