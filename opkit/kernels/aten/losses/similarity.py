"""How alike two vectors are: by their angle, or by their distance."""

from opkit.core import dtypes
from opkit.core.conditions import broadcast
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import composite
from opkit.kernels.aten import function_only, library
from opkit.kernels.aten.losses.losses import promoted_float
from opkit.kernels.typed import aten


def _direction(x: Tensor, dim: int, eps: float) -> Tensor:
    """`x` over its norm, or over `eps` if that is larger."""
    return x / aten.clamp(aten.linalg_vector_norm(x, 2, [dim], True), eps)


@composite(
    library,
    "cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor",
    out=None,
)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int, eps: float) -> Tensor:
    if not eps >= 0:
        raise InvalidValueError(f"'eps' must be 0 or more, found {eps}.")
    dtype, shape = promoted_float(x1=x1, x2=x2), broadcast(x1.shape, x2.shape)
    a, b = (_direction(aten.expand(x.to(dtypes.widened(dtype)), shape), dim, eps) for x in (x1, x2))
    return aten.sum(a * b, [dim]).to(dtype)


@composite(
    library,
    "pairwise_distance(Tensor x1, Tensor x2, float p=2., float eps=9.9999999999999995e-07,"
    " bool keepdim=False) -> Tensor",
    out=None,
)
def pairwise_distance(x1: Tensor, x2: Tensor, p: float, eps: float, keepdim: bool) -> Tensor:
    return aten.linalg_vector_norm(x1 - x2 + eps, p, [-1], keepdim)


@composite(
    library, "cdist(Tensor x1, Tensor x2, float p=2., int? compute_mode=None) -> Tensor", out=None
)
def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return aten._cdist_forward(x1, x2, p, compute_mode)


@composite(library, "pdist(Tensor self, float p=2.) -> Tensor", out=None)
def pdist(self: Tensor, p: float) -> Tensor:
    return aten._pdist_forward(self, p)


function_only("pdist")
