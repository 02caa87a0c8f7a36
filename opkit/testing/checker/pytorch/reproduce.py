"""Code that reproduces a failure in plain PyTorch."""

import sys
from collections.abc import Callable

import numpy as np
import torch

from opkit.core import dtypes
from opkit.core.dtypes import Array
from opkit.dispatch.nested import Path
from opkit.testing.checker import execute, reproduce
from opkit.testing.checker.execute import Outcome, Result
from opkit.testing.checker.pytorch import schemas
from opkit.testing.checker.pytorch.memory import INTACT, MARGIN
from opkit.testing.checker.pytorch.op_info import TorchObserver, TorchOpInfo
from opkit.testing.checker.reference import in_pytorchs_terms
from opkit.testing.checker.reproduce import Script

_KEPT = "kept_by_check_op"
_IMPORTS = {
    "nan": "from math import inf, nan",
    "inf": "from math import inf, nan",
    "mock.": "from unittest import mock",
    "np.": "import numpy as np",
    "": "import torch",
    "FakeTensorMode": "from torch._subclasses import FakeTensorMode",
    "ShapeEnv": "from torch.fx.experimental.symbolic_shapes import ShapeEnv",
    "TorchDispatchMode": "from torch.utils._python_dispatch import TorchDispatchMode",
    "kept[": f"from __main__ import {_KEPT} as kept",
}
# What `GuardedMemory` does, in as few lines as will show a fault.
_GUARDS = f"""\
zones = []
def guard(tensor):  # puts known bytes after its memory
    storage = tensor.untyped_storage()
    if (size := storage.nbytes()) and storage.resizable():
        storage.resize_(8 * size + {MARGIN})
        zones.append((storage, size))
        storage[size:].fill_({INTACT})
class Guarded(TorchDispatchMode):  # guards each tensor that the kernel makes
    def __torch_dispatch__(self, func, types, args=(), kwargs={{}}):
        if func.namespace != 'aten':
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.KEY), *args, **kwargs)
        new = func(*args, **kwargs)
        if torch.is_tensor(new) and not func._schema.returns[0].alias_info:
            guard(new)
        return new"""
_NUMPY_FILLED = """\
    empty = lambda shape, dtype=float, *rest, **more: np.full(shape, fill, dtype, *rest, **more)
    empty_like = lambda array, *rest, **more: np.full_like(array, fill, *rest, **more)
    with mock.patch.multiple(np, empty=empty, empty_like=empty_like):"""


class TorchScript(Script):
    """The same pieces of a program, for a PyTorch operator."""

    info: TorchOpInfo
    taken = Script.taken | {"torch", "mock", "mode", "guard", "zones", "dense", "stepped", "empty"}
    grad = "torch.autograd.grad({}, materialize_grads=True)"

    def __init__(self, info: TorchOpInfo, outcome: Outcome) -> None:
        super().__init__(info, outcome.case, str(info.device), "portable")
        seen = outcome.observer
        self.seen = seen if isinstance(seen, TorchObserver) else TorchObserver(execute.FILL)
        self.operands = [self.at(operand.path) for operand in outcome.operands]

    def at(self, path: Path, result: str = "result") -> str:
        returned = self.seen.returned.get(path)
        return (returned.code if returned else "{}").format(super().at(path, result))

    def tensor(self, values: Array, device: str | None = None) -> str:
        device = device or self.device
        options = f"dtype=torch.{values.dtype.name}"
        options += "" if device == "cpu" else f", device={device!r}"
        if not values.size:
            return f"torch.empty({values.shape}, {options})"
        if values.size > reproduce.MOST_WRITTEN_OUT:
            wide = values.astype(dtypes.widened(values.dtype))
            return f"torch.tensor({reproduce.keep(wide)}, {options})"
        return f"torch.tensor({reproduce.numbers(values)}, {options})"

    def operand(self, name: str, values: Array, device: str) -> str:
        placed = execute.place(self.info, self.case, name, values)
        device, descriptor = str(self.info.devices.get(name, device)), placed.descriptor
        if name not in self.case.layouts or not values.size:
            return self.tensor(values, device)
        view = f"{descriptor.lens}, {descriptor.strides}, {placed.offset}"
        return f"{self.tensor(placed.memory, device)}.as_strided({view})"

    def option(self, name: str, value: object) -> str:
        value = in_pytorchs_terms(value, self.info.types[name].leaf.kind)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        return reproduce.literal(tuple(value) if isinstance(value, torch.Size) else value)

    def program(self, lines: list[str]) -> str:
        body = "\n".join([*_operator(self.info.function), *lines])
        if "kept[" in body:  # a lambda has no name to import, so it is left where a paste finds it
            setattr(sys.modules["__main__"], _KEPT, reproduce.kept)
        plain = body.replace("equal_nan", "").replace("isnan", "")
        return "\n".join([*dict.fromkeys(v for k, v in _IMPORTS.items() if k in plain), body])

    def assert_close(self, result: Result, expected: Array, rtol: float, atol: float) -> list[str]:
        found = self.at(result.path)
        if result.tensor is None:
            found = f"torch.as_tensor({found}, dtype=expected.dtype)"
        elif self.device != "cpu":
            found += ".cpu()"
        options = f"rtol={rtol!r}, atol={atol!r}" + ", equal_nan=True" * _has_nan(expected)
        return [
            f"expected = {self.tensor(expected, 'cpu')}",
            f"torch.testing.assert_close({found}, expected, {options})",
        ]

    def has_nan(self, name: str) -> str:
        return f"torch.as_tensor({name}).isnan().any()"

    def state(self, name: str) -> str:
        view = f"{name}.shape, {name}.stride(), {name}.storage_offset()"
        return f"({view}, {name}.untyped_storage().tolist())"

    def overlaps(self, result: str, name: str) -> str:
        storage = f"{name}.untyped_storage()"
        return f"0 <= {result}.data_ptr() - {storage}.data_ptr() < {storage}.nbytes()"

    def stray_write(self, name: str, slot: int, held: str) -> list[str]:
        storage = f"{name}.untyped_storage()"
        return [
            *self.setup(),
            f"{storage}.resize_(8 * {storage}.nbytes() + {MARGIN})  # room for the stray write",
            f"result = {self.call()}",
            f"assert {name}.as_strided((), (), {slot}).item() == {held}",
        ]

    def overrun(self) -> list[str]:
        key = torch._C._dispatch_key_for_device(self.info.device.type)
        return [
            *_GUARDS.replace("KEY", key).splitlines(),
            *self.setup(),
            *(f"guard({name})" for name in self.operands),
            *reproduce.inside("Guarded()", [f"result = {self.call()}"]),
            f"assert all(set(storage[size:].tolist()) == {{{INTACT}}} for storage, size in zones)",
        ]

    def with_two_fills(self, outs: list[str], result: Result) -> list[str]:
        call = [f"    result = {self.call()}"]
        if self.seen.uses_numpys_memory:
            call = [*_NUMPY_FILLED.splitlines(), f"    {call[0]}"]
        options = "rtol=0, atol=0" + ", equal_nan=True" * _has_nan(result.values)
        return [
            "def call(fill):",
            "    # In deterministic mode, torch.empty fills its memory.",
            "    torch.use_deterministic_algorithms(fill != 0, warn_only=True)",
            *(f"    {line}" for line in self.setup()),
            *(f"    {out}.fill_(fill)" for out in outs),
            *call,
            "    torch.use_deterministic_algorithms(False)",
            f"    return {self.at(result.path)}",
            f"torch.testing.assert_close(call(0), call({execute.FILL}), {options})",
        ]

    def on_fakes(self, is_symbolic: bool) -> list[str]:
        """Lines that make the call on fake tensors."""
        static = f"static_shapes={not is_symbolic}"
        return [
            *self.setup(),
            "mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)",
            *(f"{name} = mode.from_tensor({name}, {static})" for name in self.operands),
            *reproduce.inside("mode", [f"result = {self.call()}"]),
        ]


def _has_nan(array: Array) -> bool:
    return bool(np.isnan(array).any())


def _operator(function: Callable[..., object]) -> list[str]:
    if isinstance(function, torch._ops.OpOverload):
        return [f"op = torch.ops.{function}"]
    if public := schemas.public_name(function):
        return [f"op = {public}"]
    owner = schemas.autograd_function(function)
    found = reproduce.function_code(owner or function)
    return [*found, "op = op.apply"] if owner else found
