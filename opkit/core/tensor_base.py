"""The base class of `Tensor`, to which `opkit.variants` adds the methods that call operators."""


class TensorBase:
    """Empty here, since core knows no operator. tensor_base.pyi lists what it gets."""

    __slots__ = ()
