"""What kernels are tested with. Nothing here needs pytest, so it all works in a notebook cell."""

from opkit.testing.checker.check import check_op
from opkit.testing.checker.report import CheckError, CheckReport
from opkit.testing.comparisons import assert_close, assert_equal
from opkit.testing.descriptor_params import TensorDescriptorParams
from opkit.testing.factory import TensorFactory, TensorListFactory
from opkit.testing.failures import expect_failure
from opkit.testing.features import SupportedFeatures, supported_features
from opkit.testing.guarded import guarded_memory

__all__ = [
    "CheckError",
    "CheckReport",
    "SupportedFeatures",
    "TensorDescriptorParams",
    "TensorFactory",
    "TensorListFactory",
    "assert_close",
    "assert_equal",
    "check_op",
    "expect_failure",
    "guarded_memory",
    "supported_features",
]
