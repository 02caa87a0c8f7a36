"""`fused::attention` and `fused::rms_norm`, against PyTorch in float64."""

import sys

import numpy as np
import pytest
from guard_pages import before_a_guard_page
from strided import LAYOUTS, strided

import opkit as ok

fused = ok.ops.fused


def reference(torch, q, k, v, mask=None, scale=1.0, is_causal=False):
    q, k, v = (torch.tensor(x.numpy().copy()).double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if mask is not None:
        mask = torch.tensor(mask.numpy().copy())
        is_bool = mask.dtype == torch.bool
        scores = scores.masked_fill(~mask, -np.inf) if is_bool else scores + mask
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).triu(1).bool(), -np.inf)
    return (scores.softmax(-1) @ v).numpy()


def normal(rng, *shape):
    return ok.from_numpy(rng.standard_normal(shape, np.float32))


def random_call(rng):
    batch, groups, group = rng.integers(1, 3, 3).tolist()
    queries, keys = int(rng.choice([1, 3, 5, 17, 67])), int(rng.choice([1, 7, 49, 131]))
    width, value_width = rng.choice([[1, 3], [7, 19], [16, 80], [32, 32]]).tolist()
    lens = batch, groups * group, queries, keys
    layout = rng.choice(["contiguous", None])
    tensors = [
        strided(rng, (*lens[:3], width)),
        strided(rng, (batch, groups, keys, width), layout=layout),
        strided(rng, (batch, groups, keys, value_width), layout=layout),
    ]
    shape = [n if rng.random() < 0.7 else 1 for n in lens][rng.integers(3) :]
    mask = [None, strided(rng, shape), strided(rng, shape, "bool")][rng.integers(3)]
    return (*tensors, mask, 1 / 64), bool(rng.integers(2))


@pytest.mark.parametrize("seed", range(4))
def test_any_sizes_strides_and_masks(torch, library, seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        arguments, is_causal = random_call(rng)
        wanted = reference(torch, *arguments, is_causal)
        q, k, v, mask, scale = arguments
        cut = int(rng.integers(k.shape[2]))
        past = {"past_key": k[:, :, :cut], "past_value": v[:, :, :cut]} if cut else {}
        found = fused.attention(
            *(q, k[:, :, cut:], v[:, :, cut:], mask, scale),
            is_causal=is_causal,
            joins_heads=bool(seed % 2),
            **past,
        )
        np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-5, atol=1e-5)
        assert (found.transpose(1, 2) if seed % 2 else found).is_contiguous()


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_spread_as_in_the_formula(torch, library, queries, special):
    rng = np.random.default_rng(0)
    for place in range(4):
        for is_causal in (False, True):
            q, k, v = (normal(rng, 1, 1, n, 16) for n in (queries, 140, 140))
            mask = normal(rng, queries, 140)
            mask[0, :135] = -np.inf  # whole blocks are hidden before the first key that counts
            (q, k, v, mask)[place].numpy()[..., -1, 3] = special
            found = fused.attention(q, k, v, mask, 0.25, is_causal=is_causal).numpy()
            wanted = reference(torch, q, k, v, mask, 0.25, is_causal)
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("queries", [2, 20])
def test_a_query_that_sees_nothing(library, queries):
    rng = np.random.default_rng(0)
    tensors = [normal(rng, 1, 2, n, 16) for n in (queries, 9, 9)]
    sees = ok.arange(queries)[:, None] != 1
    plain = fused.attention(*tensors, sees).numpy()
    assert np.isnan(plain[:, :, 1]).all() and np.isfinite(np.delete(plain, 1, 2)).all()
    for guard in ({"cleared": ~sees}, {"zeroes_nan": True}):
        found = fused.attention(*tensors, sees, **guard).numpy()
        np.testing.assert_array_equal(found, np.nan_to_num(plain))


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_eager_scaled_dot_product_attention_uses_it(torch, library, rank):
    rng = np.random.default_rng(rank)
    tensors = [normal(rng, *(2, heads, n, 16)[-rank:]) for heads, n in ((4, 5), (2, 9), (2, 9))]
    sees = normal(rng, 5, 9) > 0
    sees[1] = False
    for mask, is_causal in (
        (None, False),
        (None, True),
        (sees, False),
        (sees.float().log(), False),
    ):
        options = {"is_causal": is_causal, "enable_gqa": rank > 2}
        with ok.trace() as calls:
            found = ok.scaled_dot_product_attention(*tensors, mask, **options)
        assert "fused::attention" in str(calls)
        theirs = (x if x is None else torch.tensor(x.numpy()) for x in (*tensors, mask))
        wanted = torch.nn.functional.scaled_dot_product_attention(*theirs, **options)
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-5, strict=True)


def test_no_keys_or_no_queries(library):
    some, none = ok.ones(1, 2, 3, 16), ok.ones(1, 2, 0, 16)
    assert fused.attention(some, none, none).tolist() == ok.zeros(1, 2, 3, 16).tolist()
    assert fused.attention(none, some, some).shape == none.shape
    found = fused.attention(some, some, some, past_key=none, past_value=none)
    np.testing.assert_allclose(found.numpy(), 1, rtol=1e-6)


def test_the_same_bits_at_any_thread_count():
    rng = np.random.default_rng(0)
    tensors, before = [normal(rng, 2, 4, 130, 32) for _ in range(3)], ok.cpu.get_num_threads()
    try:
        results = set()
        for count in (1, 3):
            ok.cpu.set_num_threads(count)
            results.add(fused.attention(*tensors, is_causal=True).numpy().tobytes())
    finally:
        ok.cpu.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_it_touches_nothing_outside_its_tensors(torch):
    rng = np.random.default_rng(0)
    for queries, keys, width in ((1, 5, 16), (9, 51, 5), (19, 7, 48), (67, 131, 17)):
        shapes = [(1, 1, n, width) for n in (queries, queries, keys, keys)] + [(queries, keys)]
        out, *tensors = (before_a_guard_page(normal(rng, *shape).numpy()) for shape in shapes)
        with ok.kernel_library("optimized"):
            fused.attention(*tensors, 0.1, out=out)
        np.testing.assert_allclose(out.numpy(), reference(torch, *tensors, 0.1), atol=1e-5)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"key": ok.ones(1, 3, 5, 8)}, "3 heads of 'key' must divide the 4"),
        ({"key": ok.ones(1, 2, 5, 7)}, "the widths of 'query'"),
        ({"value": ok.ones(1, 2, 6, 8)}, "numbers of tokens of 'key'"),
        ({"query": ok.ones(4, 3, 8)}, "'query' must have 4 axes"),
        ({"mask": ok.ones(3, 4)}, "'mask'"),
        ({"mask": ok.ones(3, 5, dtype="int64")}, "'mask' must be bool or float32"),
        ({"past_key": ok.ones(1, 2, 5, 8)}, "must be given together"),
    ],
)
def test_bad_arguments(changed, message):
    shared = ok.ones(1, 2, 5, 8)
    with pytest.raises(ok.OpkitError, match=message):
        fused.attention(**{"query": ok.ones(1, 4, 3, 8), "key": shared, "value": shared} | changed)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rms_norm(torch, library, layout):
    rng = np.random.default_rng(0)
    for length in (1, 7, 33, 577):
        x, weight = strided(rng, (2, 3, length), layout=layout), strided(rng, (length,))
        theirs = [torch.tensor(each.numpy().copy()).double() for each in (x, weight)]
        for count in (1, 2):
            wanted = torch.rms_norm(theirs[0], [length], *theirs[1:count], eps=1e-5)
            found = fused.rms_norm(x, weight if count == 2 else None, 1e-5)
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-6)
