"""What kernels are tested with. Nothing here needs pytest, so it all works in a notebook cell."""

from opkit.testing.comparisons import assert_close, assert_equal
from opkit.testing.descriptor_params import TensorDescriptorParams
from opkit.testing.factory import TensorFactory, TensorListFactory
from opkit.testing.failures import expect_failure
from opkit.testing.features import SupportedFeatures, supported_features

__all__ = [
    "SupportedFeatures",
    "TensorDescriptorParams",
    "TensorFactory",
    "TensorListFactory",
    "assert_close",
    "assert_equal",
    "expect_failure",
    "supported_features",
]
