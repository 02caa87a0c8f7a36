"""Autocast: kernels that cast an operator's inputs before autograd sees the call.

Every tensor carries its Autocast key, and every thread excludes it. `autocast` lifts the exclusion.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator, ExitStack
from types import MethodType

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import as_device
from opkit.core.dtypes import DType, bfloat16, float16, float32
from opkit.core.errors import ArgumentError, DTypeError, UnsupportedError
from opkit.core.keys import KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack, tensors_in
from opkit.dispatch.library import BuiltinLibrary
from opkit.dispatch.local import masked_keys
from opkit.dispatch.nested import on_tensors
from opkit.dispatch.operator import Operator
from opkit.kernels.typed import aten

_DEFAULT_DTYPES = {"CPU": bfloat16, "CUDA": float16}


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.dtypes = dict(_DEFAULT_DTYPES)
        self.undo: list[ExitStack] = []


_chosen = _Chosen()


def autocast(device: str = "cpu", dtype: object = None, *, enabled: bool = True) -> "_Region":
    """In a `with` block or a decorated function, run each operator in the dtype that suits it.

    `dtype` is the 16-bit float for products. It defaults to that of the block around this one, or
    else to bfloat16 on the CPU and float16 on CUDA. Float64 and integers are never cast.
    """
    backend = "CUDA" if device == "cuda" else as_device(device).key
    if backend not in _DEFAULT_DTYPES:
        raise UnsupportedError(f"autocast has policies for CPU and CUDA, not for {device!r}.")
    if not isinstance(enabled, bool):
        raise ArgumentError(f"autocast: 'enabled' must be a bool, found {type(enabled).__name__}.")
    narrow = None if dtype is None else dtypes.tensor_dtype(dtype)
    if enabled and narrow is not None and narrow not in (bfloat16, float16):
        raise DTypeError(
            f"autocast: 'dtype' must be bfloat16 or float16, found {narrow}.\n"
            "To switch it off, pass enabled=False."
        )
    return _Region(backend, narrow if narrow in (bfloat16, float16) else None, enabled)


class _Region(ContextDecorator):
    """An autocast block. Its state is kept with the thread, so it can be nested and reused."""

    def __init__(self, backend: str, dtype: DType | None, enabled: bool) -> None:
        self.backend, self.dtype, self.enabled = backend, dtype, enabled

    def __enter__(self) -> None:
        undo, outer = ExitStack(), _chosen.dtypes[self.backend]
        undo.enter_context(_switched(self.backend, self.enabled))
        undo.callback(_chosen.dtypes.update, {self.backend: outer})
        _chosen.dtypes[self.backend] = outer if self.dtype is None else self.dtype
        _chosen.undo.append(undo)

    def __exit__(self, *exception: object) -> None:
        _chosen.undo.pop().close()

    def __repr__(self) -> str:
        return f"<autocast {'on' if self.enabled else 'off'} for {self.backend}>"


def _switched(backend: str, enabled: bool) -> AbstractContextManager[None]:
    return masked_keys(KeySet.of(f"Autocast{backend}"), allow=enabled)


class Policies:
    """The kernels of one Autocast key. Each policy is a method."""

    def __init__(self, backend: str) -> None:
        self.backend = backend

    def lower_precision(self, op: Operator, keys: KeySet, stack: Stack) -> object:
        """Products gain the most speed from 16 bits, and lose the least."""
        return self._call(op, keys, self._cast(stack, _chosen.dtypes[self.backend]))

    def full_precision(self, op: Operator, keys: KeySet, stack: Stack) -> object:
        """These need the range or the digits of float32."""
        return self._call(op, keys, self._cast(stack, float32))

    def float32_result(self, op: Operator, keys: KeySet, stack: Stack) -> object:
        """A reduction is asked for a float32 result, which spares a copy of its input."""
        place = op.binder.places["dtype"]
        if stack[place] is None and self._is_eligible(stack[0]):
            stack = [*stack[:place], float32, *stack[place + 1 :]]
        return self._call(op, keys, stack)

    def promote(self, op: Operator, keys: KeySet, stack: Stack) -> object:
        """These need one dtype, so all inputs get the widest."""
        narrow = _chosen.dtypes[self.backend]
        all_narrow = all(x.dtype == narrow for x in tensors_in(stack) if self._is_eligible(x))
        return self._call(op, keys, self._cast(stack, narrow if all_narrow else float32))

    def refuse(self, op: Operator, keys: KeySet, stack: Stack) -> object:
        """The gradient of `binary_cross_entropy` may not fit the float16 that its input came in."""
        raise UnsupportedError(
            f"{op.name} is not safe under autocast, since its gradient may overflow float16.\n"
            "Leave out the sigmoid, and use binary_cross_entropy_with_logits."
        )

    def preview(self, kernel: MethodType, op: Operator, stack: Stack) -> object:
        """For `explain`: the same policy, with nothing copied and nothing called."""
        return kernel.__func__(_DryRun(self.backend), op, KeySet(), stack)

    def _is_eligible(self, tensor: Tensor) -> bool:
        is_here = tensor.storage.device.key == self.backend
        return is_here and tensor.dtype in (float16, bfloat16, float32)

    def _cast(self, stack: Stack, dtype: DType) -> Stack:
        def cast(tensor: Tensor) -> Tensor:
            must = self._is_eligible(tensor) and tensor.dtype != dtype
            return self._convert(tensor, dtype) if must else tensor

        return [on_tensors(cast, value) for value in stack]

    def _convert(self, tensor: Tensor, dtype: DType) -> Tensor:
        # An ordinary call, which autograd records: so gradients flow back through the cast.
        return aten._to_copy(tensor, dtype=dtype)

    def _call(self, op: Operator, keys: KeySet, stack: Stack) -> object:
        with _switched(self.backend, False):  # so that inner calls are not cast again
            return op.redispatch(keys.below(f"Autocast{self.backend}"), stack)


class _DryRun(Policies):
    def _convert(self, tensor: Tensor, dtype: DType) -> Tensor:
        return Tensor(TensorDescriptor(dtype, tensor.shape), tensor.storage, 0, "static")

    def _call(self, op: Operator, keys: KeySet, stack: Stack) -> object:
        return stack


_cpu, _cuda = Policies("CPU"), Policies("CUDA")
# PyTorch's lists, for the operators that opkit has. As there, `out=` and in-place overloads are
# left alone, since their dtype is given.
POLICY_LISTS: list[tuple[str, Callable[[Operator, KeySet, Stack], object], str]] = [
    (
        "AutocastCPU",
        _cpu.lower_precision,
        "addmm baddbmm bmm conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding "
        "conv_transpose1d conv_transpose2d.input conv_transpose3d.input linear matmul mm prelu "
        "scaled_dot_product_attention",
    ),
    (
        "AutocastCPU",
        _cpu.full_precision,
        "binary_cross_entropy binary_cross_entropy_with_logits cdist cross_entropy_loss "
        "grid_sampler grid_sampler_2d grid_sampler_3d huber_loss kl_div l1_loss mse_loss nll_loss "
        "prod prod.dim_int reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
        "replication_pad3d smooth_l1_loss trace",
    ),
    ("AutocastCPU", _cpu.promote, "cat index_copy stack"),
    (
        "AutocastCUDA",
        _cuda.lower_precision,
        "addmm addmv baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input "
        "conv_transpose3d.input convolution einsum linear matmul mm mv prelu "
        "scaled_dot_product_attention",
    ),
    (
        "AutocastCUDA",
        _cuda.full_precision,
        "_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d "
        "_upsample_nearest_exact2d _upsample_nearest_exact3d acos asin "
        "binary_cross_entropy_with_logits cdist cosh cosine_similarity erfinv exp expm1 "
        "group_norm huber_loss kl_div l1_loss layer_norm log log10 log1p log2 logsumexp mse_loss "
        "native_layer_norm nll_loss norm.Scalar norm.ScalarOpt_dim pdist pow.Scalar "
        "pow.Tensor_Scalar pow.Tensor_Tensor reciprocal rms_norm rsqrt sinh smooth_l1_loss "
        "softplus tan upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d "
        "upsample_nearest2d upsample_nearest3d upsample_trilinear3d",
    ),
    (
        "AutocastCUDA",
        _cuda.float32_result,
        "cumprod cumsum linalg_vector_norm log_softmax.int prod prod.dim_int softmax.int sum "
        "sum.dim_IntList",
    ),
    (
        "AutocastCUDA",
        _cuda.promote,
        "addcdiv addcmul atan2 dot grid_sampler index_put scatter_add tensordot",
    ),
    ("AutocastCUDA", _cuda.refuse, "binary_cross_entropy"),
]

_library = BuiltinLibrary("aten")
for _key, _kernel, _names in POLICY_LISTS:
    for _name in _names.split():
        _library.impl(_name, _kernel, _key, boxed=True)
