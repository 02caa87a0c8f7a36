"""Pixel shuffle turns `r * r` channels into one, `r` times as high and wide, and back again."""

from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError
from opkit.kernels import general, same
from opkit.kernels.aten import ConcreteDescriptor, function_only, library
from opkit.kernels.patterns.ordering import Order, image_order
from opkit.kernels.typed import aten


def _check(self: TensorDescriptor, factor: int, name: str) -> None:
    require(len(self.lens) >= 3, f"'self' must end in C, H, W; found shape {self.lens}.")
    if not 0 < factor * abs(factor) < 2**63:
        raise InvalidValueError(
            f"'{name}' must be positive, with a square that fits int64; found {factor}."
        )


def _shuffle_shape(self: TensorDescriptor, upscale_factor: int) -> Shape:
    _check(self, upscale_factor, "upscale_factor")
    *batch, channels, height, width = self.lens
    block = upscale_factor**2
    require(
        channels % block == 0,
        f"the {channels} channels of 'self' must be a multiple of {block}, the square of "
        "'upscale_factor'.",
    )
    return (*batch, channels // block, height * upscale_factor, width * upscale_factor)


def _unshuffle_shape(self: TensorDescriptor, downscale_factor: int) -> Shape:
    _check(self, downscale_factor, "downscale_factor")
    *batch, channels, height, width = self.lens
    r = downscale_factor
    require(
        (height % r == 0) & (width % r == 0),
        f"the height and width of 'self' {self.lens} must be multiples of 'downscale_factor' {r}.",
    )
    return (*batch, channels * r * r, height // r, width // r)


def _order(self: TensorDescriptor) -> Order:
    return image_order(self) if len(self.lens) == 4 else ()


@general(
    library,
    "pixel_shuffle(Tensor self, int upscale_factor) -> Tensor",
    same(),
    _shuffle_shape,
    order=_order,
    widens=False,
    grad={"self": lambda grad, upscale_factor: aten.pixel_unshuffle(grad, upscale_factor)},
)
def pixel_shuffle(self: Array, upscale_factor: int, result: ConcreteDescriptor) -> Array:
    r, (height, width) = upscale_factor, self.shape[-2:]
    if self.size:
        self = self.reshape(-1, r, r, height, width).transpose(0, 3, 1, 4, 2)
    return self.reshape(result.lens)


@general(
    library,
    "pixel_unshuffle(Tensor self, int downscale_factor) -> Tensor",
    same(),
    _unshuffle_shape,
    order=_order,
    widens=False,
    grad={"self": lambda grad, downscale_factor: aten.pixel_shuffle(grad, downscale_factor)},
)
def pixel_unshuffle(self: Array, downscale_factor: int, result: ConcreteDescriptor) -> Array:
    r, (height, width) = downscale_factor, result.lens[-2:]
    if self.size:
        self = self.reshape(-1, height, r, width, r).transpose(0, 2, 4, 1, 3)
    return self.reshape(result.lens)


function_only("pixel_shuffle pixel_unshuffle")
