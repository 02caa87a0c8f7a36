"""A module: the kernels of one source, and the variables that they share."""

import re
from pathlib import Path

from opkit.backends.cuda import files
from opkit.backends.cuda.cards import Card, get_simulated_card
from opkit.backends.cuda.devices import CUDA_DEVICES, Program, Variables, driver
from opkit.backends.cuda.kernel import Kernel, parameters_of, text_and_folder
from opkit.backends.parameters import Parameter, check_source, read_parameters
from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import CompileError, DeviceError, ErrorCode, InvalidValueError
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor

_MOST_AXES = 6
_PROBE = "opkit_variable"
# A kernel that uses the variable, and whose signature gives its type and its axes' lengths.
_PROBE_SOURCE = """
template <unsigned long long opkit_n> struct opkit_Length { char opkit_bytes[opkit_n + 1]; };
template <class opkit_T, int opkit_axis> struct opkit_Axis { typedef opkit_Length<0> opkit_type; };
template <class opkit_T, size_t opkit_n, int opkit_axis>
struct opkit_Axis<opkit_T[opkit_n], opkit_axis> : opkit_Axis<opkit_T, opkit_axis - 1> {};
template <class opkit_T, size_t opkit_n>
struct opkit_Axis<opkit_T[opkit_n], 0> { typedef opkit_Length<opkit_n> opkit_type; };
extern "C" __global__ void opkit_variable(const volatile void** opkit_at, decltype(&NAME), AXES) {
  *opkit_at = &NAME;
}
"""


class Module:
    """The device code of `source`, which is text or a `pathlib.Path`. Its host code is ignored.

    Its kernels share its `__device__` and `__constant__` variables. Those live on `device`, or
    else where they are first used.
    """

    def __init__(self, source: str | Path, *, device: str | None = None) -> None:
        if device is not None and device not in CUDA_DEVICES:
            raise DeviceError(f"Module: 'device' must be 'sim' or 'cuda', found {device!r}.")
        text, folder = text_and_folder(source)
        self.source, self.device = check_source(text, _PROBE)[0], device
        self._files = files.gather(self.source, folder)
        self._variables: dict[str, Variables] = {}
        self._programs: dict[tuple[str, str, Card | None], tuple[Program, list[Parameter]]] = {}
        self._tensors: dict[str, Tensor] = {}

    def __repr__(self) -> str:
        return f"<Module of {len(self.source.splitlines())} lines>"

    def kernel(
        self, name: str, *, strided: bool = False, max_dynamic_shared_bytes: int | None = None
    ) -> Kernel:
        """A `__global__` function. A template is named with its arguments: "f<float, 4>"."""
        kernel = _ModuleKernel(
            self.source, name, strided=strided, max_dynamic_shared_bytes=max_dynamic_shared_bytes
        )
        kernel.module = self
        return kernel

    def variable(self, name: str) -> Tensor:
        """A tensor over a `__device__` or `__constant__` variable. Write to it with `copy_`."""
        if not (isinstance(name, str) and re.fullmatch(r"[\w:]+", name)):
            raise InvalidValueError(f"Module: 'name' must be like 'weights', found {name!r}.")
        if name not in self._tensors:
            device = self.device or "sim"
            signature, buffer = self._probe(device, name)
            _, item, *axes = read_parameters(signature, [name] * (2 + _MOST_AXES))
            shape = [axis.size - 1 for axis in axes if axis.size > 1]
            if item.kind in "sp":  # the bytes of each struct or pointer
                descriptor = TensorDescriptor("uint8", (*shape, item.size))
            else:
                # Wider unsigned dtypes do not exist, so the signed ones stand in.
                dtype = f"int{8 * item.size}" if item.kind == "u" and item.size > 1 else item.dtype
                descriptor = TensorDescriptor(dtype, (*shape, *[item.lanes] * (item.lanes > 1)))
            storage = Storage(CUDA_DEVICES[device], buffer, descriptor.nbytes)
            self.device, self._tensors[name] = device, Tensor(descriptor, storage, 0, "static")
        return self._tensors[name]

    def _probe(self, device: str, name: str) -> tuple[bytes, object]:
        axes = (f"opkit_Axis<decltype({name}), {i}>::opkit_type*" for i in range(_MOST_AXES))
        probe = _PROBE_SOURCE.replace("AXES", ", ".join(axes)).replace("&NAME", f"&{name}")
        whole = self._files._replace(source=f"{self.source}\n{probe}")
        try:
            found = files.compiled(whole, lambda code: self._on(device).find(code, _PROBE))
        except CompileError as error:
            line = re.search(r"did not compile, line (\d+):", str(error))
            if not line or int(line[1]) <= self.source.count("\n") + 1:
                raise CompileError(str(error).replace(_PROBE, "the module"), error.code) from None
            found = None
        if found is None:
            raise CompileError(
                f"the source has no __device__ or __constant__ variable {name!r}.",
                ErrorCode.NotFound,
            )
        return found

    def _on(self, device: str) -> Variables:
        if device not in self._variables:
            self._variables[device] = driver(device).new_variables()
        return self._variables[device]

    def _compiled(self, device: str, name: str) -> tuple[Program, list[Parameter]]:
        key = device, name, get_simulated_card() if device == "sim" else None
        variables = self._on(device)
        if key not in self._programs:
            program = files.compiled(self._files, lambda code: variables.compile(code, name))
            self._programs[key] = program, parameters_of(program, self._files, name)
        if variables.pointers():
            self.device = self.device or device
            if device != self.device:
                raise DeviceError(
                    f"{name}: this module's variables are on {self.device!r}, so it cannot run on "
                    f"{device!r}.\nMake another with Module(source, device={device!r})."
                )
        return self._programs[key]


class _ModuleKernel(Kernel):
    module: Module

    def _program(self, device: str) -> tuple[Program, list[Parameter]]:
        return self.module._compiled(device, self.name)

    def _variables(self, device: str) -> Variables:
        return self.module._on(device)

    @property
    def _default_device(self) -> str:
        return self.module.device or "sim"
