"""Whole models: on symbolic shapes, captured and compiled, under autocast, and trained."""

from types import SimpleNamespace

import numpy as np
import pytest

import opkit as ok
from opkit import graph
from opkit.core.conditions import ShapeEnv, recording
from opkit.testing import assert_close

aten = ok.ops.aten
WORDS, WIDTH, HEADS, LENGTH = 11, 16, 2, 8


def attention(m, x, w):
    batch, length = x.size(0), x.size(1)
    q, k, v = (
        part.view(batch, length, HEADS, WIDTH // HEADS).transpose(1, 2)
        for part in m.linear(x, w["qkv"], w["qkv_bias"]).chunk(3, -1)
    )
    mixed = m.scaled_dot_product_attention(q, k, v, is_causal=True)
    return m.linear(mixed.transpose(1, 2).flatten(2), w["out"])


def transformer(m, w, tokens):
    """`m` is opkit, or PyTorch's functions."""
    x = w["words"][tokens] + w["places"][: tokens.size(1)]
    x = x + attention(m, m.layer_norm(x, (WIDTH,), w["gain"], w["shift"]), w)
    gate, up = m.linear(m.rms_norm(x, (WIDTH,), w["rms_gain"]), w["up"]).chunk(2, dim=-1)
    x = x + m.dropout(m.linear(m.silu(gate) * m.gelu(up), w["down"]), 0.1, False)
    return m.linear(x, w["words"])


def loss_of(m, w, text):
    logits = transformer(m, w, text[:, :-1])
    return m.cross_entropy_loss(logits.view(-1, WORDS), text[:, 1:].reshape(-1))


def weights(m, **options):
    rng = np.random.default_rng(0)
    shapes = {"words": WORDS, "places": LENGTH, "qkv": 3 * WIDTH, "out": WIDTH, "up": 2 * WIDTH}
    arrays = {
        name: rng.normal(0, 0.2, (n, WIDTH)) for name, n in (shapes | {"down": WIDTH}).items()
    }
    arrays |= {"qkv_bias": np.zeros(3 * WIDTH), "shift": np.zeros(WIDTH)}
    arrays |= {"gain": np.ones(WIDTH), "rms_gain": np.ones(WIDTH)}
    return {name: m.tensor(array.astype("float32"), **options) for name, array in arrays.items()}


def text_of(m, **options):
    """Each row counts in steps of its own, so the next word depends on the last two."""
    return m.tensor(np.arange(1, 5)[:, None] * np.arange(1, LENGTH + 2) % WORDS, **options)


def train(m, steps, **options):
    w, text, losses = weights(m, requires_grad=True, **options), text_of(m, **options), []
    for _ in range(steps):
        loss = loss_of(m, w, text)
        loss.backward()
        losses.append(loss.item())
        with m.no_grad():
            for parameter in w.values():
                parameter -= 0.3 * parameter.grad
                parameter.grad = None
    return losses


@pytest.fixture
def pytorch(torch):
    """torch and torch.nn.functional in one namespace, as opkit has them."""
    functional = torch.nn.functional
    return SimpleNamespace(
        **vars(torch) | vars(functional), cross_entropy_loss=functional.cross_entropy
    )


def test_a_transformer_trains_to_pytorchs_losses(pytorch):
    losses = train(ok, 20)
    np.testing.assert_allclose(losses, train(pytorch, 20), rtol=1e-4)
    assert losses[-1] < losses[0] / 2


def test_flops_are_those_that_pytorch_counts(pytorch):
    from torch.utils.flop_counter import FlopCounterMode

    def count(m, counter):
        w, text = weights(m, requires_grad=True, device="meta"), text_of(m, device="meta")
        with counter:
            loss_of(m, w, text).backward()
            m.baddbmm(w["out"], w["out"][None], w["down"][None])
            m.dot(m.mv(w["out"], w["gain"]), m.addmv(w["gain"], w["out"], w["gain"]))
        return counter

    theirs = count(pytorch, FlopCounterMode(display=False))
    assert count(ok, ok.FlopCounterMode()).total == theirs.get_total_flops()


def test_autocast_gives_pytorchs_dtypes_and_about_its_loss(pytorch):
    def run(m):
        w, text = weights(m), text_of(m)
        with m.autocast("cpu"):
            results = loss_of(m, w, text), transformer(m, w, text[:, 1:]), m.mv(w["out"], w["gain"])
        return results[0].item(), [str(x.dtype).removeprefix("torch.") for x in results]

    (loss, dtypes), (expected, their_dtypes) = run(ok), run(pytorch)
    assert dtypes == their_dtypes and loss == pytest.approx(expected, rel=0.01)


def test_a_captured_transformer_compiles_with_no_fallback():
    w, inputs = weights(ok), {"text": text_of(ok)}
    compiled = graph.compile(graph.capture(lambda text: loss_of(ok, w, text), inputs))
    other = {"text": inputs["text"].flip(1)}
    assert_close(compiled(other)[0], loss_of(ok, w, other["text"]))
    assert not compiled.program(other).kept


def test_a_node_of_attention_is_random_only_with_dropout():
    def results(p):
        g = graph.Graph()
        x = g.constant(np.eye(8, dtype="float32"))
        g.push("y", g.call(aten.scaled_dot_product_attention, x, x, x, None, p))
        compiled = graph.compile(graph.passes.fold_constants(g))
        return [compiled({})[0].tolist() for _ in range(2)], compiled.program({})

    (first, second), program = results(0.0)
    assert first == second and not program.kept and len(program.launches) <= 1
    (first, second), _ = results(0.5)
    assert first != second


def meta(*shape, dtype="float32"):
    return ok.empty(shape, dtype, "meta").requires_grad_(dtype == "float32")


def attend(mask=None, **options):
    key = meta("b", 2, "s", "e")
    query = meta("b", 4 if "enable_gqa" in options else 2, "l", "e")
    return aten.scaled_dot_product_attention(query, key, key, mask, **options)


def labels(*shape):
    return meta(*shape, dtype="int64")


SYMBOLIC = {
    "(b, 2, l, e)": [
        lambda: attend(is_causal=True, dropout_p=0.1),
        lambda: attend(meta("b", 1, "l", "s", dtype="bool")),
        lambda: attend(meta("l", "s")),
        lambda: aten.einsum("...ls,...se->...le", [meta("b", 2, "l", "s"), meta(1, "s", "e")]),
        lambda: aten.linear(meta("b", 2, "l", "s"), meta("e", "s"), meta("e")),
        lambda: aten.rms_norm(meta("b", 2, "l", "e"), meta("e").shape, meta("e")),
        lambda: aten.group_norm(meta("b", 2, "l", "e"), 2),
        lambda: aten.feature_dropout(meta("b", 2, "l", "e"), 0.5, True),
        lambda: aten._safe_softmax(meta("b", 2, "l", "e"), -1),
        lambda: aten.prelu(meta("b", 2, "l", "e"), meta(2)),
    ],
    "(b, 4, l, e)": [lambda: attend(enable_gqa=True)],
    "(b, l)": [
        lambda: aten.cross_entropy_loss(meta("b", "c", "l"), labels("b", "l"), None, 0, 0, 0.1),
        lambda: aten.cosine_similarity(meta("b", "c", "l"), meta("c", "l")),
        lambda: aten.tensordot(meta("b", "c"), meta("l", "c"), [1], [1]),
    ],
    "()": [
        lambda: aten.cross_entropy_loss(meta("b", "c"), labels("b"), meta("c").detach()),
        lambda: aten.cross_entropy_loss(meta("b", "c"), meta("b", "c")),
        lambda: aten.binary_cross_entropy(meta("b"), meta("b")),
        lambda: aten.binary_cross_entropy_with_logits(meta("b"), meta("b")),
        lambda: aten.smooth_l1_loss(meta("b"), meta("b")),
        lambda: aten.dot(aten.mv(meta("b", "c"), meta("c")), meta("b")),
    ],
}


@pytest.mark.parametrize(("shape", "call"), [(s, c) for s in SYMBOLIC for c in SYMBOLIC[s]])
def test_symbolic_shapes_need_no_conditions(shape, call):
    with recording(env := ShapeEnv()):
        result = call()
        result.sum().backward()
    assert (str(result.shape), list(env.conditions)) == (shape, [])


def test_images_of_symbolic_sizes():
    x = meta("b", 3, "h", "w")
    assert str(aten.upsample_bicubic2d(x, None, False, [2, 0.5]).shape) == "(b, 3, 2*h, w // 2)"
    assert str(aten.conv2d(x, meta(5, 3, 2, 3), padding="same").shape) == "(b, 5, h, w)"
    assert str(aten.pad(x, [1, 2, 0, -1], "circular").shape) == "(b, 3, h - 1, w + 3)"
    assert str(aten.im2col(x, 3, 1, 1, 1).shape) == "(b, 27, h*w)"
    assert aten.instance_norm(x, meta(3), None, None, None, True, 0.1, 1e-5, False).shape == x.shape
