"""From a plan to launches: the step that chooses a kernel library, for the CPU and CUDA alike."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from opkit.backends.cuda.devices import has_driver
from opkit.backends.launch import Buffer, Declined, Operand, Schedule, misalignment
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, Device
from opkit.core.errors import ShapeError
from opkit.core.shape_env import has_hints
from opkit.core.storage import allocate
from opkit.core.tensor import MOST_AXES, Tensor, require_few_axes
from opkit.dispatch.binding import Stack, tensors_in
from opkit.dispatch.nested import located, on_tensors
from opkit.kernels import libraries
from opkit.kernels.libraries import CPU_FALLBACK, CUDA, PORTABLE
from opkit.kernels.patterns.definition import Definition, Plan, PlanType, call_key, recall, remember
from opkit.kernels.patterns.ordering import is_laid_out_as
from opkit.kernels.patterns.outputs import OutDtype

BY_WAY_OF_THE_HOST = "data goes from one device to another by way of the host"


@dataclass(frozen=True, slots=True)
class Specialization:
    """All that descriptors and options decide about a call. What is left is to run its launches."""

    plan: Plan
    library: str
    why: str
    # Its operands are the arguments at `places`, and then the results. There is none if the call
    # goes to the CPU fallback, or if only the kernel can tell the result's shape.
    schedule: Schedule | None = None
    places: tuple[int, ...] = ()
    has_lists: bool = False  # whether one of those arguments holds tensors, and is not one itself
    in_place: bool = False  # whether a result may be an input, element for element
    takes_all: bool = False  # whether the arguments are the operands, as they stand

    def operands(self, args: Stack) -> list[Operand]:
        """The schedule's first operands, out of a call's arguments."""
        if self.takes_all:
            return args
        if self.has_lists:
            return [tensor for place in self.places for _, tensor in located(args[place])]
        operands = []
        for place in self.places:
            operands.append(args[place])
        return operands


class Computation(Definition[PlanType]):
    """A definition whose kernels fill new memory. Views are the other kind."""

    out_dtype: OutDtype = "exact"
    crosses_devices = False  # copies do; between two devices, they stage their data on the host
    has_optimized = False
    has_cuda = False

    # What a pattern provides.

    def cpu_library(self, plan: PlanType, args: Stack) -> tuple[str, str]:
        """The library for a call on the CPU, and why."""
        return PORTABLE, "the operator has no optimized kernel"

    def operand_places(self, library: str, plan: PlanType, args: Stack) -> list[int]:
        """The arguments that the library's kernel reads anew in each call. The rest are options."""
        raise NotImplementedError

    def add_launches(
        self, library: str, schedule: Schedule, plan: PlanType, args: Stack, outs: list[Buffer]
    ) -> None:
        """Fill `schedule`, or raise `Declined`. In `args`, each operand is a buffer."""
        raise NotImplementedError

    def takes_out(self, library: str, out: TensorDescriptor, result: TensorDescriptor) -> bool:
        """Whether the kernel can write an `out` whose dtype or strides are not the result's."""
        return True

    def works_in_place(self, library: str) -> bool:
        """Whether the kernel has read an element by the time that it writes the same one."""
        return True

    def check_out(self, args: Stack) -> None:
        """Refuse options that make no sense beside an `out`."""

    def compute_open(self, plan: PlanType, args: Stack, device: Device) -> list[Tensor]:
        """The results of a plan with open axes. Their kernel allocates them, so it is no launch."""
        raise NotImplementedError

    # What all patterns share.

    def specialization(self, args: Stack, device: Device) -> Specialization:
        """The specialization of a functional call, from the cache if the call has been seen."""
        key = self, libraries.local.library, call_key(args, self.any_value), placement(args, device)
        return cast(Specialization, recall(key)) or remember(key, self._specialize(args, device))

    def _specialize(self, args: Stack, device: Device) -> Specialization:
        plan = self.plan(args)
        first = plan.results[0]
        if (first.is_symbolic and not has_hints()) or len(first.lens) > MOST_AXES:
            raise ShapeError(
                f"a tensor with data has {MOST_AXES} axes at most, and none symbolic; found shape "
                f"{first.lens}.\nUse device='meta'."
            )
        try:
            library, why = self._library(plan, args, device)
            return self._with_launches(library, why, plan, args, device, plan.results)
        except Declined as reason:
            if device.key == "CUDA" and not self.crosses_devices:
                return Specialization(plan, CPU_FALLBACK, str(reason))
            return self._with_launches(PORTABLE, str(reason), plan, args, device, plan.results)

    def _library(self, plan: PlanType, args: Stack, device: Device) -> tuple[str, str]:
        if device is CPU:
            return self.cpu_library(plan, args)
        if device.key != "CUDA":
            raise Declined(BY_WAY_OF_THE_HOST)
        if not self.has_cuda:
            raise Declined("the operator has no CUDA kernel")
        if not has_driver(device):
            raise Declined(f"{device.name!r} cannot run CUDA source")
        for tensor in tensors_in(args):
            require_few_axes(tensor.shape)
        return CUDA, f"the operator has a CUDA kernel, to run on {device.name!r}"

    def _with_launches(
        self,
        library: str,
        why: str,
        plan: PlanType,
        args: Stack,
        device: Device,
        outs: Sequence[Tensor | TensorDescriptor],
    ) -> Specialization:
        if plan.open_axes:
            if library != PORTABLE:
                raise Declined("the result's shape depends on data")
            return Specialization(plan, library, why)
        schedule, values = Schedule(device), list(args)
        places = self.operand_places(library, plan, args)
        has_lists = any(not isinstance(args[place], Tensor | int | float) for place in places)
        for place in places:
            value = args[place]
            is_number = isinstance(value, int | float)
            values[place] = (
                schedule.operand(value) if is_number else on_tensors(schedule.operand, value)
            )
        buffers = [schedule.operand(out) for out in outs]
        for place, (buffer, result) in enumerate(zip(buffers, plan.results, strict=True)):
            if is_laid_out_as(buffer, result):  # then only the strides of length-1 axes can differ
                buffers[place] = buffer.view(buffer.lens, cast(tuple[int, ...], result.strides))
        self.add_launches(library, schedule, plan, values, buffers)
        in_place = self.works_in_place(library)
        takes_all = not has_lists and places == [*range(len(args))]
        return Specialization(
            plan, library, why, schedule, tuple(places), has_lists, in_place, takes_all
        )

    def specialization_into(
        self, args: Stack, device: Device, outs: Sequence[Tensor]
    ) -> Specialization:
        """The same for results that go into `outs`. With no schedule, it cannot write those."""
        call = self.specialization(args, device)
        plan, cannot = cast(PlanType, call.plan), Specialization(call.plan, call.library, call.why)
        if call.schedule is None or plan.masked:
            return cannot
        pairs = [(out.descriptor, result) for out, result in zip(outs, plan.results, strict=True)]
        is_aligned = device is CPU or not any(map(misalignment, outs))
        if is_aligned and all(out == result for out, result in pairs):
            return call
        for out, result in pairs:
            is_alike = out.dtype == result.dtype and is_laid_out_as(out, result)
            if not (is_alike or self.takes_out(call.library, out, result)):
                return cannot
        try:
            return self._with_launches(call.library, call.why, plan, args, device, outs)
        except Declined:
            return cannot

    def compute(self, call: Specialization, args: Stack, device: Device) -> list[Tensor]:
        """Allocate a call's results, and run its launches. An "unbound" tensor can be resized."""
        if call.schedule is None:
            return self.compute_open(cast(PlanType, call.plan), args, device)
        results = []
        for descriptor in call.plan.results:
            results.append(Tensor(descriptor, allocate(device, descriptor.nbytes), 0, "unbound"))
        call.schedule.run(call.operands(args) + results)
        return results


def placement(args: Stack, device: Device) -> Hashable:
    """What a specialization off the CPU depends on besides descriptors: devices and alignment."""
    homes = [(tensor.storage.device, tensor) for tensor in tensors_in(args)]
    return device, *[(home, home is CPU or misalignment(tensor)) for home, tensor in homes]
