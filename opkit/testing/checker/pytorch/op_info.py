"""A PyTorch operator or function that is called with opkit's tensors, and returns opkit's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch._ops import OpOverload, OpOverloadPacket

from opkit.core import creation
from opkit.core.errors import ArgumentError, DTypeError
from opkit.core.tensor import Tensor
from opkit.dispatch.nested import Path, located, mapped
from opkit.dispatch.schema import Schema
from opkit.testing.checker.cases import Case, on_arrays
from opkit.testing.checker.op_info import Example, Observer, OpInfo
from opkit.testing.checker.pytorch import errors, memory, schemas
from opkit.testing.checker.pytorch.memory import Argument, tensors_in
from opkit.testing.checker.reference import in_pytorchs_terms


class Returned(NamedTuple):
    """What PyTorch says of a result, before it is copied."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    code: str  # converts it to the form in which it is compared


class TorchObserver(Observer):
    def __init__(self, fill: int) -> None:
        super().__init__(fill)
        self.returned: dict[Path, Returned] = {}
        self.uses_numpys_memory = False


class TorchOpInfo(OpInfo):
    """One overload or function, with what one example says of devices and gradients."""

    is_pytorch = True
    refuses_with = "torch._check"

    def __init__(self, function: Callable[..., object], schema: Schema, device: torch.device):
        super().__init__(function, schema)
        self.overload = function if isinstance(function, OpOverload) else None
        self.module = function if isinstance(function, torch.nn.Module) else None
        self.is_built_in = self.is_pytorchs(function)
        self.passes_errors_on = self.is_built_in  # so does a function that only calls a built-in
        self.device = device
        self.devices: dict[str, torch.device] = {}  # of arguments that are elsewhere
        self.needs_gradient: set[str] = set()
        self.has_unguarded_result = False
        self._survived: set[object] = set()

    @property
    def is_uninitialized(self) -> bool:
        name = self.schema.name.replace("::", ".").rpartition(".")[2]
        return "empty" in name.split("_")[:2]

    @staticmethod
    def is_pytorchs(function: object) -> bool:
        """Whether it is one of PyTorch's own operators, functions or modules."""
        if isinstance(function, OpOverloadPacket):
            return function._qualified_op_name.startswith("aten::")
        if isinstance(function, OpOverload):
            return torch._library.utils.is_builtin(function)
        if isinstance(function, torch.nn.Module):
            return all(type(part).__module__.startswith("torch.nn.") for part in function.modules())
        return schemas.public_name(function) is not None

    def has_kernel(self, key: str) -> bool:
        name = self.name if self.overload else ""
        if not (name and torch._C._dispatch_has_kernel(name)):
            return False
        return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)

    @property
    def is_composite(self) -> bool:
        return self.has_kernel("CompositeImplicitAutograd")

    @property
    def has_backward(self) -> bool:
        keys = "Autograd", f"Autograd{torch._C._dispatch_key_for_device(self.device.type)}"
        return self.overload is None or self.is_composite or any(map(self.has_kernel, keys))

    def siblings(self, name: str) -> Iterator[OpInfo]:
        for op in schemas.overloads(name) if self.overload else ():
            other = TorchOpInfo(op, schemas.operator_schema(op), self.device)
            other.devices = self.devices
            yield other

    def bind(self, example: Example) -> Case:
        """The case keeps the example's layouts, where they are among those that a case can have."""
        args, kwargs = example
        gives_out = set(self.outs) & set(kwargs) or len(args) > len(self.inputs)
        arguments = self.schema.arguments if gives_out else tuple(self.inputs)
        schema = replace(self.schema, arguments=arguments)
        stack = schemas.bound(schema, copied(example))
        given = dict(zip((a.name for a in arguments), args, strict=False)) | kwargs
        layouts = {}
        for (name, *_), tensor in tensors_in(given):
            if tensor.requires_grad:
                self.needs_gradient.add(name)
            if tensor.device.type == "cpu" and any(not t.is_cpu for _, t in tensors_in(given)):
                self.devices[name] = tensor.device
            if not tensor.is_contiguous():
                layouts[name] = _layout(tensor)
        values = on_arrays(lambda tensor: tensor.numpy().copy(), stack, Tensor)
        named = {a.name: value for a, value in zip(arguments, values, strict=True)}
        kept = {n: v for n, v in named.items() if not (self.functional and n in self.outs)}
        return Case(kept, layouts)

    def converted(self, values: Mapping[str, object]) -> tuple[dict[str, object], list[Argument]]:
        """The arguments as PyTorch takes them."""
        arguments: list[Argument] = []

        def one(name: str, value: object) -> object:
            def copy(tensor: Tensor) -> torch.Tensor:
                arguments.append(Argument(tensor, self.devices.get(name, self.device)))
                return arguments[-1].tensor

            return on_arrays(copy, in_pytorchs_terms(value, self.types[name].leaf.kind), Tensor)

        return {name: one(name, value) for name, value in values.items()}, arguments

    def call(self, values: Mapping[str, object]) -> object:
        """Takes PyTorch's tensors. A module's buffers are left as they were."""
        buffers = [(b, b.clone()) for b in self.module.buffers()] if self.module else []
        try:
            return super().call(values)
        finally:
            for buffer, before in buffers:
                buffer.data.copy_(before)

    def observer(self, fill: int) -> TorchObserver:
        return TorchObserver(fill)

    def observed_call(self, values: Mapping[str, object], observer: Observer) -> object:
        assert isinstance(observer, TorchObserver)
        theirs, arguments = self.converted(values)
        self._try_if_empty(theirs, arguments)
        guards, state = memory.GuardedMemory(observer.fill), self._random_state()
        try:
            with memory.numpy_filled(observer.fill) as filled, guards:
                returned = self.call(theirs)
        except Exception as error:
            raise errors.judged(error, self.passes_errors_on) from error
        finally:
            for argument in arguments:
                argument.copy_back()
            zones = [*(zone for each in arguments for zone in each.zones), *guards.zones.values()]
            observer.overrun = next(filter(None, (zone.damage() for zone in zones)), None)
        if any(located(returned)):
            raise ArgumentError(f"{self.name} returns an opkit tensor for PyTorch's.")
        observer.is_random = state != self._random_state()
        observer.uses_numpys_memory = bool(filled)
        for path, tensor in tensors_in(returned, ("",)):
            plain, code = memory.comparable(tensor)
            strides = tensor.stride() if tensor.layout == torch.strided else ()
            facts = tensor.dtype, tuple(tensor.shape), strides, tensor.device
            observer.returned[path] = Returned(*facts, code)
            is_new = plain.ndim and plain.numel() and not any(a.view(plain) for a in arguments)
            if is_new and (self.is_built_in or plain.untyped_storage() not in guards.zones):
                self.has_unguarded_result = True
        return mapped(lambda value: _result(value, arguments), returned)

    def _try_if_empty(self, values: Mapping[str, object], arguments: list[Argument]) -> None:
        """An empty tensor's `data_ptr()` is null, so native code that reads it kills Python."""
        shapes = tuple(argument.tensor.shape for argument in arguments)
        is_risky = any(0 in shape for shape in shapes) and not self.passes_errors_on
        if is_risky and self.device.type == "cpu" and shapes not in self._survived:
            errors.try_in_a_fork(lambda: self.call(values))
            self._survived.add(shapes)

    def _random_state(self) -> list[bytes]:
        states = [torch.get_rng_state()]
        if self.device.type != "cpu":
            states.append(torch.get_device_module(self.device).get_rng_state(self.device))
        return [state.numpy().tobytes() for state in states]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Undo the caller's `no_grad` or `inference_mode`, and keep a GPU's generator as it is."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            if self.device.type != "cpu":
                forked = torch.random.fork_rng([self.device], device_type=self.device.type)
                stack.enter_context(forked)
            yield


def _result(value: object, arguments: list[Argument]) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    plain = memory.comparable(value)[0]
    same = [argument.source for argument in arguments if argument.tensor is value]
    views = [view for argument in arguments for view in argument.view(plain)]
    return (same or views or [memory.to_opkit(plain)])[0]


def _layout(tensor: torch.Tensor) -> str:
    if tensor.ndim > 3 and tensor.movedim(1, -1).is_contiguous():
        return "channels-last"
    return "transposed" if tensor.ndim > 1 and tensor.stride(-1) > tensor.stride(-2) else "stepped"


def copied(example: Example) -> Example:
    """The example with opkit's tensors, and with its own generators."""

    def copy(value: object) -> object:
        if isinstance(value, tuple) and not any(tensors_in(value)):
            return value
        if isinstance(value, list | tuple):
            return [copy(item) for item in value]
        if isinstance(value, dict):
            return {key: copy(item) for key, item in value.items()}
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, np.ndarray):
            return creation.tensor(value)
        return _checked_copy(value) if isinstance(value, torch.Tensor) else value

    return tuple(map(copy, example[0])), {name: copy(value) for name, value in example[1].items()}


def _checked_copy(tensor: torch.Tensor) -> Tensor:
    problem = None
    if tensor.dtype not in memory.DTYPES:
        problem = f"dtype {tensor.dtype}"
    elif tensor.layout != torch.strided or tensor.is_nested:
        problem = "a sparse or nested layout"
    elif tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        problem = "no data"
    if problem:
        raise DTypeError(
            f"check_op: an example must hold dense tensors of bool, integer or floating dtypes "
            f"that opkit has; found one with {problem}.\n"
            "Check a function that builds that argument from such tensors."
        )
    return memory.to_opkit(tensor)
