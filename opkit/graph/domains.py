"""loco's domains. Outside the tensor domain, axes have names but no layout.

A convolution takes a feature map, whether that was NCHW or NHWC as a tensor. Only the nodes that
encode and decode know a layout, so no other node needs a version for each.
"""

from typing import Any, ClassVar

from opkit.graph.shapes import TensorShape

TENSOR, FEATURE, FILTER, DEPTHWISE_FILTER = "tensor", "feature", "filter", "depthwise_filter"
BIAS, MATRIX = "bias", "matrix"
NUMBER = "number"  # not loco's: a length or another Python number, which aten calls take as such

# The order in which `dims` lists them, and in which a running graph holds them.
AXES = {
    FEATURE: ("count", "depth", "height", "width"),
    FILTER: ("count", "depth", "height", "width"),
    DEPTHWISE_FILTER: ("multiplier", "depth", "height", "width"),
    BIAS: ("length",),
    MATRIX: ("height", "width"),
}


class NamedShape(TensorShape):
    """A shape whose axes are attributes, as in `shape.height`."""

    axes: ClassVar[tuple[str, ...]]

    def __getattr__(self, name: str) -> Any:
        if name not in self.axes:
            raise AttributeError(f"a {self.domain} has {', '.join(self.axes)}, but no {name!r}")
        return self.dims and self.dims[self.axes.index(name)]

    def _key(self) -> object:
        return self.domain, super()._key()

    def __reduce__(self) -> tuple[object, ...]:
        return in_domain, (TensorShape(self.dims, self.dtype), self.domain)

    def __repr__(self) -> str:
        named = (f"{axis}={dim}" for axis, dim in zip(self.axes, self.dims or (), strict=False))
        return f"{self.dtype} {self.domain}[{', '.join(named)}]"


_CLASSES = {
    domain: type(f"{domain.title()}Shape", (NamedShape,), {"domain": domain, "axes": axes})
    for domain, axes in AXES.items()
}


def in_domain(shape: TensorShape, domain: str | None) -> TensorShape:
    """The same lengths and dtype, as a shape of that domain."""
    return _CLASSES[domain](shape.dims, shape.dtype) if domain in _CLASSES else shape
