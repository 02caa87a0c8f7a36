"""opkit: a readable, working model of what lies under `torch.exp(x)`.

Every aten operator is a function here, as in `torch`, and PyTorch's dtype names are here too. They
are not in `__all__`, so that `from opkit import *` hides no builtin such as `max` or `float`.

`opkit.cpu`, `opkit.cuda`, `opkit.graph`, `opkit.testing`, `opkit.viz` and `opkit.course` load on
first use, as do the aten operators. `opkit.kernels` is for defining your own.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from opkit.backends.cuda import devices as _devices  # noqa: F401  (it adds "sim" and "cuda")
from opkit.core.creation import from_dlpack, from_memory, from_numpy
from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import (
    AllocationError,
    ArgumentError,
    CompileError,
    DeviceError,
    DTypeError,
    ErrorCode,
    ExportError,
    GraphError,
    IndexingError,
    InvalidValueError,
    OpkitError,
    RegistrationError,
    SchemaError,
    ShapeError,
    UndecidedError,
    UnknownOperatorError,
    UnsupportedError,
    ZeroDivisorError,
)
from opkit.core.keys import KeySet
from opkit.core.promotion import result_type
from opkit.core.tensor import Tensor
from opkit.dispatch import registry as _registry
from opkit.dispatch.definition import Tag
from opkit.dispatch.explain import explain
from opkit.dispatch.library import Library
from opkit.dispatch.local import exclude_keys, include_keys
from opkit.dispatch.lookup import find_op, ops
from opkit.dispatch.operator import Operator
from opkit.dispatch.parser import parse_schema
from opkit.dispatch.table import fallthrough
from opkit.dispatch.tracing import trace
from opkit.kernels.fallback import cpu_fallback
from opkit.kernels.generator import manual_seed
from opkit.kernels.layout_conversion import to_layout
from opkit.kernels.libraries import kernel_library
from opkit.transforms.autocast import autocast
from opkit.transforms.autograd.engine import grad
from opkit.transforms.autograd.grad_mode import enable_grad, no_grad
from opkit.transforms.autograd.gradcheck import gradcheck
from opkit.transforms.autograd.kernels import register_gradient
from opkit.transforms.autograd.nodes import AutogradError
from opkit.transforms.modes import DispatchMode, FlopCounterMode, LoggingMode
from opkit.variants import aten as _aten
from opkit.variants import constants as _constants
from opkit.variants import functional as _functional
from opkit.variants import methods as _methods  # noqa: F401  (it gives Tensor its methods)
from opkit.variants.aten import *  # noqa: F403
from opkit.variants.constants import *  # noqa: F403
from opkit.variants.functional import *  # noqa: F403
from opkit.variants.functional import empty, tensor
from opkit.variants.missing import not_in_the_module as _not_in_the_module

__version__ = "0.1.0"
__all__ = [
    "AllocationError",
    "ArgumentError",
    "AutogradError",
    "CompileError",
    "DTypeError",
    "DeviceError",
    "DispatchMode",
    "ErrorCode",
    "ExportError",
    "FlopCounterMode",
    "GraphError",
    "IndexingError",
    "InvalidValueError",
    "KeySet",
    "Library",
    "LoggingMode",
    "Operator",
    "OpkitError",
    "RegistrationError",
    "SchemaError",
    "ShapeError",
    "Tag",
    "Tensor",
    "TensorDescriptor",
    "UndecidedError",
    "UnknownOperatorError",
    "UnsupportedError",
    "ZeroDivisorError",
    "autocast",
    "cpu_fallback",
    "empty",
    "enable_grad",
    "exclude_keys",
    "explain",
    "fallthrough",
    "find_op",
    "from_dlpack",
    "from_memory",
    "from_numpy",
    "grad",
    "gradcheck",
    "include_keys",
    "kernel_library",
    "manual_seed",
    "no_grad",
    "ops",
    "parse_schema",
    "register_gradient",
    "result_type",
    "tensor",
    "to_layout",
    "trace",
]

_registry.load_on_first_use("aten", lambda: importlib.import_module("opkit.kernels.aten"))
_registry.load_on_first_use("fused", lambda: importlib.import_module("opkit.kernels.fused"))


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """What `%load_ext opkit` calls. It adds the cell magic `%%cuda`."""
    importlib.import_module("opkit.cli.magic").register(shell)


if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from opkit import course as course
    from opkit import cpu as cpu
    from opkit import cuda as cuda
    from opkit import graph as graph
    from opkit import kernels as kernels
    from opkit import testing as testing
    from opkit import viz as viz
else:  # a type checker that saw `__getattr__` would let any misspelt name pass
    _LAZY = ("cpu", "cuda", "graph", "testing", "viz", "course")

    def __getattr__(name: str) -> ModuleType:
        if name in _LAZY:
            return importlib.import_module(f"opkit.{name}")
        raise _not_in_the_module(name, __dir__())

    def __dir__() -> list[str]:
        pytorchs = {*_aten.__all__, *_constants.__all__, *_functional.__all__}
        return sorted({*__all__, *pytorchs, *_LAZY, "kernels", "__version__"})
