"""Classification losses. Scores have the axes N, C and any others; labels have no C."""

from opkit.core.conditions import require
from opkit.core.dims import maximum
from opkit.core.dtypes import float64, int64
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import require_one_of, require_shape, upcast
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten


@operator("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    log_probabilities: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The sums are in float64, since they may be far larger than their ratio."""
    shape, dtype = log_probabilities.shape, log_probabilities.dtype
    require_one_of(reduction, ("none", "sum", "mean"), "reduction")
    require(len(shape) >= 2, f"the scores need the axes N and C, found shape {shape}.")
    require_shape(labels, (shape[0], *shape[2:]), "target")
    require_shape(weights, shape[1:2], "weight")
    labels = labels.to(int64)
    ignored = aten.full_like(labels, False, dtype="bool")
    if ignore_index is not None:
        ignored = labels == ignore_index
    labels = aten.masked_fill(labels, ignored, 0)
    picked = aten.squeeze(aten.gather(log_probabilities, 1, aten.unsqueeze(labels, 1)), 1)
    shares = aten.full_like(picked, 1) if weights is None else aten.index(weights, [labels])
    shares = aten.masked_fill(shares.to(float64), ignored, 0)
    losses = aten.masked_fill(-picked.to(float64) * shares, ignored, 0)
    if reduction != "mean":
        return (losses if reduction == "none" else aten.sum(losses)).to(dtype)
    if weights is None and ignore_index is None:  # like ReduceMean, which gives 0 for nothing
        return (aten.sum(losses) / maximum(labels.descriptor.numel, 1)).to(dtype)
    return (aten.sum(losses) / aten.sum(shares)).to(dtype)


@operator("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    require(scores.ndim >= 2, f"the scores need the axes N and C, found shape {scores.shape}.")
    log_probabilities = aten._log_softmax(upcast(scores), 1, False)
    loss = negative_log_likelihood(
        log_probabilities, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss.to(scores.dtype), log_probabilities.to(scores.dtype)
