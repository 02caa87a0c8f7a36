"""ONNX's operators as its specification's text gives them, in NumPy, for float64 arrays."""

import math
from typing import NamedTuple

import numpy as np


def single(attribute):
    return float(np.float32(attribute))


EPSILON = single(1e-5)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x / 2 * np.vectorize(math.erfc, [float])(-x / math.sqrt(2))


def elu(x, alpha=1.0, gamma=1.0):
    return gamma * np.where(x < 0, alpha * np.expm1(x), x)


def celu(x, alpha=1.0):
    return np.maximum(0, x) + np.minimum(0, alpha * np.expm1(x / alpha))


def shrink(x, bias=0.0, lambd=0.5):
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.logaddexp.reduce(shifted, axis, keepdims=True)


def mean(x, axes):
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def centred(x, axes):
    once = x - mean(x, axes)
    return once - mean(once, axes)


def standardized(x, axes, epsilon=EPSILON):
    return centred(x, axes) / np.sqrt(mean(centred(x, axes) ** 2, axes) + epsilon)


def mvn(x, axes=(0, 2, 3), epsilon=1e-9):
    distances = centred(x, tuple(axes))
    return distances / (np.sqrt(mean(distances**2, tuple(axes))) + single(epsilon))


def group_norm(x, scale, bias, num_groups, epsilon=EPSILON, stash_type=1):
    batch, channels, *rest = x.shape
    groups = x.reshape(batch, num_groups, channels // num_groups * math.prod(rest))
    scale, bias = (
        np.repeat(each, channels // len(each)).reshape(channels, *[1] * len(rest))
        for each in (scale, bias)
    )
    return standardized(groups, (2,), epsilon).reshape(x.shape) * scale + bias


def layer_norm(x, scale, bias=0, axis=-1, epsilon=EPSILON):
    return standardized(x, tuple(range(axis % x.ndim, x.ndim)), epsilon) * scale + bias


def rms_norm(x, scale, axis=-1, epsilon=EPSILON, stash_type=1):
    return x / np.sqrt(mean(x * x, tuple(range(axis % x.ndim, x.ndim))) + epsilon) * scale


def batch_norm(x, scale, bias, old_mean, old_variance, training_mode):
    return standardized(x, (0, 2, 3)) * scale[:, None, None] + bias[:, None, None]


def norm(x, axes, p=2):
    top = np.abs(x).max(tuple(axes), keepdims=True, initial=0)
    top = np.where(np.isfinite(top) & (top > 0), top, 1)
    return top * (np.abs(x / top) ** p).sum(tuple(axes), keepdims=True) ** (1 / p)


def lp_normalization(x, axis=-1, p=2):
    return np.where(norm(x, [axis], p) == 0, 0, x / norm(x, [axis], p))


def windows(x, kernel_shape):
    return np.lib.stride_tricks.sliding_window_view(x, kernel_shape, (2, 3))


def lrn(x, size):
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    sums = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return x / (1 + single(1e-4) / size * sums) ** 0.75


def nll(x, labels, weights=None, reduction="mean", ignore_index=None):
    counts = labels != ignore_index
    labels = np.where(counts, labels, 0)
    shares = np.where(counts, 1 if weights is None else weights[labels], 0)
    losses = np.where(counts, -np.take_along_axis(x, labels[:, None], 1)[:, 0] * shares, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / shares.sum()}[reduction]


def attention(q, k, v, scale=None, is_causal=0, softcap=0):
    k, v = (np.repeat(each, q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    if is_causal:
        scores = np.where(np.tri(*scores.shape[2:]), scores, -np.inf)
    return np.exp(log_softmax(scores)) @ v


def rotary(x, cos, sin):
    (a, b), cos, sin = np.split(x, 2, 3), cos[:, None], sin[:, None]
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], 3)


def causal_conv(x, weight, bias, activation):
    length, size = x.shape[2], weight.shape[2]
    past = np.pad(x, [(0, 0), (0, 0), (size - 1, 0)])
    z = sum(weight[:, :, j] * past[:, :, j : j + length] for j in range(size)) + bias[:, None]
    return z * sigmoid(z)


def linear_attention(q, k, v, **_):
    return np.tril(q @ k.swapaxes(1, 2)) @ v / math.sqrt(q.shape[2])


class Formula(NamedTuple):
    """`operands(x)` makes all the inputs of the node from one array of four axes."""

    op_type: str
    opset: int
    function: object
    attributes: dict
    operands: object
    is_pointwise: bool

    def __str__(self):
        return "-".join(map(str, [self.op_type, self.opset, *self.attributes.values()]))


def pointwise(op_type, opset, function, operands=lambda x: [x], **attributes):
    return Formula(op_type, opset, function, attributes, operands, True)


def whole(op_type, opset, function, operands=lambda x: [x], **attributes):
    return Formula(op_type, opset, function, attributes, operands, False)


def wave(*shape):
    """Parameters from 0.5 to 1.5."""
    return 1 + np.sin(np.arange(math.prod(shape))).reshape(shape) / 2


def gated(x):
    return [x, wave(*x.shape)]


def by_channel(x):
    return [x, wave(x.shape[1]), -wave(x.shape[1])]


def labelled(x):
    return [x, np.arange(x[:, 0].size).reshape(x[:, 0].shape) % x.shape[1]]


def weighted(x):
    return [*labelled(x), wave(x.shape[1])]


def sequences(x):
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


def attending(x):
    batch, _, length, size = x.shape
    return [x, wave(batch, 1, length, size), wave(batch, 1, length, 3)]


SELU = {"alpha": single(1.6732632423543772), "gamma": single(1.0507009873554805)}
FORMULAS = [
    pointwise("Celu", 12, celu, alpha=-2.0),
    pointwise("Celu", 28, celu, alpha=single(0.3)),
    pointwise("Elu", 6, elu),
    pointwise("Elu", 22, elu, alpha=single(-0.3)),
    pointwise("Selu", 6, lambda x: elu(x, **SELU)),
    pointwise("Selu", 22, elu, alpha=7e4, gamma=-0.125),
    pointwise("Gelu", 20, gelu),
    pointwise("Gelu", 20, gelu, approximate="tanh"),
    pointwise("GeGLU", 29, lambda a, b: gelu(a) * b, gated),
    pointwise("HardSigmoid", 22, lambda x: np.clip(single(0.2) * x + 0.5, 0, 1)),
    pointwise("HardSwish", 22, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    pointwise("Mish", 22, lambda x: x * np.tanh(np.logaddexp(0, x))),
    pointwise("Shrink", 9, shrink, bias=single(0.1), lambd=single(0.1)),
    pointwise("Softplus", 22, lambda x: np.logaddexp(0, x)),
    pointwise("Softsign", 22, lambda x: x / (1 + abs(x))),
    pointwise("Swish", 24, lambda x, alpha: x * sigmoid(alpha * x), alpha=single(1.702)),
    pointwise("SwiGLU", 28, lambda a, b: a * sigmoid(a) * b, gated),
    pointwise("ThresholdedRelu", 22, lambda x, alpha: np.where(x > alpha, x, 0), alpha=single(0.3)),
    pointwise("Mean", 13, lambda *terms: sum(terms) / 3, lambda x: [x, x, x]),
    pointwise("Softmax", 13, lambda x: np.exp(log_softmax(x))),
    pointwise("LogSoftmax", 13, log_softmax, axis=1),
    whole("MeanVarianceNormalization", 9, mvn),
    whole("MeanVarianceNormalization", 13, mvn, axes=[-1]),
    whole("MeanVarianceNormalization", 29, mvn, epsilon=0.5),
    whole("GroupNormalization", 18, group_norm, lambda x: [x, wave(1), wave(1)], num_groups=1),
    whole("GroupNormalization", 21, group_norm, by_channel, num_groups=2),
    whole("GroupNormalization", 21, group_norm, by_channel, num_groups=1, stash_type=10),
    whole("InstanceNormalization", 22, lambda *xs: group_norm(*xs, len(xs[1])), by_channel),
    whole("LayerNormalization", 17, layer_norm, lambda x: [x, *[wave(x.shape[3])] * 2]),
    whole("LayerNormalization", 17, layer_norm, lambda x: [x, wave(x.shape[3])], axis=1),
    whole("BatchNormalization", 15, batch_norm, lambda x: [x, *[wave(4)] * 4], training_mode=1),
    whole("RMSNormalization", 23, rms_norm, lambda x: [x, wave(x.shape[3])]),
    whole("RMSNormalization", 23, rms_norm, lambda x: [x, wave(1)], axis=1, stash_type=10),
    whole("LpNormalization", 22, lp_normalization),
    whole("LpNormalization", 22, lp_normalization, axis=1, p=1),
    whole("LRN", 13, lrn, size=3),
    whole("ReduceL2", 13, norm, axes=[1, 3]),
    whole("ReduceLogSum", 13, lambda x: np.log(x.sum(keepdims=True)), lambda x: [abs(x)]),
    whole("ReduceLogSumExp", 13, lambda x: np.logaddexp.reduce(x.ravel()).reshape(1, 1, 1, 1)),
    whole("LogCumSumExp", 29, np.logaddexp.accumulate, axis=-1),
    whole("GlobalLpPool", 22, lambda x, p: norm(x, [2, 3], p), p=20),
    whole(
        "LpPool",
        22,
        lambda x, kernel_shape, p: norm(windows(x, kernel_shape), [4, 5], p)[..., 0, 0],
        kernel_shape=[1, 1],
        p=3,
    ),
    whole("NegativeLogLikelihoodLoss", 22, nll, weighted, ignore_index=1),
    whole("NegativeLogLikelihoodLoss", 12, nll, labelled, reduction="none"),
    whole("SoftmaxCrossEntropyLoss", 13, lambda x, *xs: nll(log_softmax(x, 1), *xs), weighted),
    whole("Attention", 23, attention, attending, is_causal=1),
    whole("Attention", 24, attention, attending, scale=-0.25, softcap=30.0),
    whole(
        "RotaryEmbedding",
        23,
        rotary,
        lambda x: [np.tile(x, 2), *[wave(x.shape[0], *x.shape[2:])] * 2],
    ),
    whole(
        "CausalConvWithState",
        27,
        causal_conv,
        lambda x: [sequences(x), wave(x.shape[1], 1, 3), wave(x.shape[1])],
        activation="silu",
    ),
    whole(
        "GroupedMatMul",
        29,
        lambda x, w, chosen, bias: np.einsum("mk,mskn->msn", x, w[chosen]) + bias[chosen],
        lambda x: [
            x[:, 0, :, :].sum(1),
            wave(2, x.shape[3], 3),
            np.ones((len(x), 2), int),
            wave(2, 3),
        ],
    ),
    whole(
        "LinearAttention",
        27,
        linear_attention,
        lambda x: [wave(len(x), x.shape[2], 2), wave(len(x), x.shape[2], 2), x[:, 0]],
        kv_num_heads=1,
        q_num_heads=1,
        update_rule="linear",
    ),
]
