"""What kernels are tested with. Nothing here needs pytest, so it all works in a notebook cell."""

from opkit.testing.allocator import guarded_memory
from opkit.testing.assertions import (
    SupportedFeatures,
    assert_close,
    assert_equal,
    expect_failure,
    supported_features,
)
from opkit.testing.checker.check_op import check_op
from opkit.testing.checker.report import CheckError, CheckReport
from opkit.testing.factory import TensorDescriptorParams, TensorFactory, TensorListFactory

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
