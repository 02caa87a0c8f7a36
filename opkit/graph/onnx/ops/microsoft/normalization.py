"""Layer norms that have taken in the sum before them: a residual, or a token's embeddings."""

from opkit.core.conditions import require
from opkit.core.dtypes import float32, int32, int64
from opkit.core.errors import GraphError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import as_float32, require_one_of, require_shape, upcast, zeros
from opkit.graph.onnx.ops.microsoft.common import INT32, require_dtype, require_floats
from opkit.graph.onnx.ops.microsoft.quantized import dequantized
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_EPSILON = as_float32(1e-12)


def _sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    require(x.ndim in (2, 3), f"'input' needs 2 or 3 axes, found shape {x.shape}.")
    require(2 <= skip.ndim <= x.ndim, f"'skip' {skip.shape} does not fit 'input' {x.shape}.")
    require_shape(skip, (*skip.shape[:-2], *x.shape[-2:]), "skip")
    require_shape(bias, x.shape[-1:], "bias")
    total = upcast(x) + aten.expand(upcast(skip), x.shape)
    return total if bias is None else total + upcast(bias)


def _layer_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> list[Tensor]:
    require_shape(gamma, x.shape[-1:], "gamma")
    require_shape(beta, x.shape[-1:], "beta")
    weights = upcast(gamma), None if beta is None else upcast(beta)
    return list(aten.native_layer_norm(x, x.shape[-1:], *weights, epsilon))


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float = _EPSILON,
) -> list[Tensor]:
    """The result, each row's mean and inverse deviation, and the sum that was normalized."""
    require_floats(input=x, skip=skip, gamma=gamma, beta=beta, bias=bias)
    total = _sum(x, skip, bias)
    y, mean, inverse = _layer_norm(total, gamma, beta, epsilon)
    return [y.to(x.dtype), mean.to(float32), inverse.to(float32), total.to(x.dtype)]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None, *, epsilon: float = _EPSILON
) -> list[Tensor]:
    """The same four, of an RMS norm. It subtracts no mean, and so gives zeros for that."""
    require_floats(input=x, skip=skip, gamma=gamma, bias=bias)
    total = _sum(x, skip, bias)
    require_shape(gamma, x.shape[-1:], "gamma")
    y = aten.rms_norm(total, x.shape[-1:], upcast(gamma), epsilon)
    inverse = aten.rsqrt(aten.mean(total * total, [-1], True) + epsilon).to(float32)
    return [y.to(x.dtype), zeros(inverse.shape, inverse), inverse, total.to(x.dtype)]


def _rows(
    ids: Tensor,
    segments: Tensor | None,
    positions: Tensor | None,
    tables: tuple[Tensor, Tensor, Tensor | None],
) -> list[Tensor]:
    """For each token: the rows of its word, its position and, if there is a table, its segment."""
    require_dtype(INT32, input_ids=ids, segment_ids=segments, position_ids=positions)
    require(ids.ndim == 2, f"'input_ids' needs 2 axes, found shape {ids.shape}.")
    require_shape(segments, ids.shape, "segment_ids")
    if (segments is None) != (tables[2] is None):
        raise GraphError("it takes 'segment_ids' and 'segment_embedding' together, or neither.")
    for table in (each for each in tables if each is not None):
        require(table.ndim == 2, f"an embedding needs 2 axes, found shape {table.shape}.")
        require_shape(table, (table.shape[0], tables[0].shape[1]), "each embedding")
    if positions is None:
        length, most = ids.shape[1], tables[1].shape[0]
        require(length <= most, f"'position_embedding' has {most} rows, for {length} tokens.")
        positions = aten.arange(length, dtype=int64, device=ids.device)
    pairs = zip(tables, (ids, aten.expand(positions, ids.shape), segments), strict=True)
    return [
        aten.embedding(table, at) for table, at in pairs if table is not None and at is not None
    ]


def _token_counts(ids: Tensor, mask: Tensor | None) -> Tensor:
    require_dtype(INT32, mask=mask)
    require_shape(mask, ids.shape, "mask")
    return zeros(ids.shape[:1], ids) if mask is None else aten.sum(mask == 1, [1]).to(int32)


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """A `mask_index_type` of 0 only says that the model does not read the second output."""
    require_floats(word=words, position=positions, segment=segments, gamma=gamma, beta=beta)
    require_one_of(mask_index_type, (0, 1), "mask_index_type")
    first, *others = map(
        upcast, _rows(input_ids, segment_ids, position_ids, (words, positions, segments))
    )
    total = sum(others, first)
    y = _layer_norm(total, gamma, beta, epsilon)[0]
    return [y.to(words.dtype), _token_counts(input_ids, mask), total.to(words.dtype)]


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    *parameters: Tensor | None,
    epsilon: float = _EPSILON,
) -> list[Tensor]:
    """`parameters` are a scale for each of the five weights, and then a zero point for each."""
    if len(parameters) != 10:
        raise GraphError(f"it takes 18 inputs, found {8 + len(parameters)}.")

    def real(codes: Tensor, place: int) -> Tensor:
        if (scale := parameters[place]) is None:
            raise GraphError(f"input {8 + place}, a scale, is left out.")
        return dequantized(codes, scale, parameters[5 + place])

    rows = _rows(input_ids, segment_ids, None, (words, positions, segments))
    first, *others = map(real, rows, range(3))
    y = _layer_norm(sum(others, first), real(gamma, 3), real(beta, 4), epsilon)[0]
    return [y, _token_counts(input_ids, mask)]
