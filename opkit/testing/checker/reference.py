"""The user's reference function, called with NumPy's, PyTorch's or opkit's arrays."""

import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

from opkit.core import creation, dtypes
from opkit.core.dtypes import Array
from opkit.core.tensor import Tensor, untracked
from opkit.dispatch.lookup import Overloads
from opkit.dispatch.operator import Operator
from opkit.testing.checker.cases import Case, on_arrays
from opkit.testing.checker.op_info import OpInfo, is_pytorch

_TORCH_FORMATS = {"contiguous": "contiguous_format", "preserve": "preserve_format"}


class Reference:
    """One way to call the reference. `kind` is "numpy", "torch" or "opkit".

    With `omits_defaults`, an argument that is at its default is left out, so it need not take it.
    """

    def __init__(
        self, function: Callable[..., object], info: OpInfo, kind: str, omits_defaults: bool
    ):
        self.function = function
        self.info = info
        self.kind = kind
        self.omits_defaults = omits_defaults
        self.error: Exception | None = None  # of the last call
        self.seconds = 0.0  # likewise

    def __call__(self, case: Case) -> list[Array] | None:
        """Its results, or None if it does not take this call."""
        args, kwargs = [], {}
        try:
            for argument in self.info.inputs:
                value = case.args[argument.name]
                is_optional = self.omits_defaults and argument.default_text is not None
                is_default = type(value) is type(argument.default) and value == argument.default
                if is_optional and is_default:
                    continue
                value = self._converted(value, argument.type.leaf.kind)
                if is_optional or argument.kwarg_only:
                    kwargs[argument.name] = value
                else:
                    args.append(value)
            start = time.perf_counter()
            returned = self.function(*args, **kwargs)
            self.seconds = time.perf_counter() - start
            in_place = returned is None and self.info.written
            return list(_arrays(args[0] if in_place else returned))
        except Exception as error:
            self.error = error
            return None

    def is_deterministic(self, case: Case) -> bool:
        """Whether it gives the same results each time."""
        return len({b"".join(a.tobytes() for a in self(case) or ()) for _ in range(3)}) == 1

    def _converted(self, value: object, kind: str) -> object:
        if self.kind == "opkit":
            return on_arrays(creation.tensor, value)
        if self.kind == "numpy":
            if isinstance(value, list) and kind in ("int", "SymInt"):
                return tuple(value)  # NumPy takes no list as `axis`
            return on_arrays(lambda array: array.astype(dtypes.widened(array.dtype)), value)
        torch = sys.modules["torch"]

        def tensor(array: Array) -> object:
            wide = torch.from_numpy(array.astype(dtypes.widened(array.dtype)))
            return wide.to(getattr(torch, array.dtype.name))

        return on_arrays(tensor, in_pytorchs_terms(value, kind))


def in_pytorchs_terms(value: object, kind: str) -> object:
    """A dtype, a layout or a memory format as PyTorch spells it. Other values stay as they are."""
    if isinstance(value, str | np.dtype) and kind in ("ScalarType", "Layout", "MemoryFormat"):
        return getattr(sys.modules["torch"], _TORCH_FORMATS.get(str(value), str(value)))
    return value


def _arrays(value: object) -> Iterator[Array]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _arrays(item)
    elif isinstance(value, Tensor):
        yield untracked(value).numpy()
    elif hasattr(value, "detach"):
        yield creation.tensor(value.detach().cpu()).numpy()
    elif value is not None:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf" and array.dtype != dtypes.bfloat16:
            raise TypeError(f"it returns {type(value).__name__}, not real numbers")
        yield array


def ways_to_call(function: Callable[..., object], info: OpInfo) -> list[Reference]:
    """The likeliest comes first. PyTorch is tried only if the user has imported it."""
    kinds = ["numpy", *(["torch"] if sys.modules.get("torch") else []), "opkit"]
    if is_pytorch(function):
        kinds = ["torch"]
    elif isinstance(function, Operator | Overloads):
        kinds = ["opkit"]
    return [
        Reference(function, info, kind, omits_defaults)
        for kind in kinds
        for omits_defaults in (False, True)
    ]
