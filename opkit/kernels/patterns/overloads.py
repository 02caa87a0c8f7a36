"""Deriving the functional, `out=` and in-place overloads of a definition, and their kernels."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from opkit.core.devices import CPU, META, Device, as_device
from opkit.core.errors import AllocationError, OpkitError, UnsupportedError
from opkit.core.keys import BACKEND_BITS, KeySet
from opkit.core.tensor import Tensor, new_tensor
from opkit.dispatch import sites
from opkit.dispatch.binding import Stack, tensors_in
from opkit.dispatch.definition import Reasons
from opkit.dispatch.library import Library, derive, impl_derived
from opkit.dispatch.operator import Operator, definition_fallbacks
from opkit.dispatch.parser import parse_schema
from opkit.dispatch.schema import Alias, Argument, Schema, Type
from opkit.dispatch.table import EXPLICIT, Kernel
from opkit.dispatch.tracing import note_library, tracers
from opkit.kernels import libraries
from opkit.kernels.fallback import cpu_fallback
from opkit.kernels.libraries import CPU_FALLBACK
from opkit.kernels.patterns.computation import Computation, Specialization, placement
from opkit.kernels.patterns.definition import Plan, cache, call_key, remember
from opkit.kernels.patterns.outputs import Destination, can_write, common_device

Returned: TypeAlias = Tensor | tuple[Tensor | None, ...]

_CPU_BIT = KeySet.of("CPU") & BACKEND_BITS
definition_fallbacks["CUDA"] = Kernel(
    cpu_fallback, "CUDA", True, sites.site_of(cpu_fallback) or sites.caller(__package__)
)


class Overload:
    """One schema of a definition. Its methods are the kernels that the dispatcher calls."""

    def __init__(self, definition: Computation[Plan], schema: Schema) -> None:
        self.definition = definition
        self.site = definition.site
        self.names = [argument.name for argument in schema.arguments]
        self.written = {a.name: i for i, a in enumerate(schema.arguments) if a.type.is_written}
        self.in_place = 0 in self.written.values() and not schema.arguments[0].kwarg_only
        self._first_out = -len(self.written)  # among a schedule's operands
        self._names_memory = not {"device", "pin_memory"}.isdisjoint(self.names)
        # The places of the numbers whose values are no part of the cache's key, as in x * 0.1.
        varying = (definition.names[place] for place in definition.any_value)
        self._any_value = {self.names.index(name) for name in varying if name in self.names}

    def run(self, op: Operator, keys: KeySet, stack: Stack, device: Device = CPU) -> Returned:
        """Look the call's launches up, or specialize it; then run them."""
        key: tuple[Hashable, ...] = self, libraries.local.library, call_key(stack, self._any_value)
        if device is not CPU or keys & BACKEND_BITS != _CPU_BIT:
            key += (placement(stack, device),)
        try:
            call = cache.get(key) or remember(key, self._specialize(stack, device))
            if tracers:
                note_library(call.library)
            if call.library is CPU_FALLBACK:
                results = None
            elif self.written:
                results = self._into_outs(call, stack, device)
            else:
                results = self.definition.compute(call, stack, device)
        except OpkitError as error:
            raise error.within(op.name) from None
        except MemoryError:
            raise AllocationError(f"{op.name}: there is too little memory for the call.") from None
        if results is None:
            return cpu_fallback(op, keys, stack)  # type: ignore[no-any-return]
        return results[0] if len(results) == 1 else self._several(call.plan, results)

    def any_device(self, op: Operator, keys: KeySet, stack: Stack) -> Returned:
        """For CUDA, where "sim" and "cuda" share a key, and for copies between devices."""
        is_elsewhere = self._names_memory and self._asks_for_other_memory(stack)
        device = self._device(op, stack) if is_elsewhere or keys & BACKEND_BITS != _CPU_BIT else CPU
        return self.meta(op, keys, stack) if device is META else self.run(op, keys, stack, device)

    def _specialize(self, stack: Stack, device: Device) -> Specialization:
        """The definition's specialization, with its operands looked up in this overload's stack.

        If the launches can write the caller's `out` tensors, those are the last operands.
        """
        args = self._functional_args(stack)
        to = self._destination(self.definition.plan(args), stack, args)
        if to is None or to.resizes:
            call = self.definition.specialization(args, device)
            return replace(call, schedule=None) if self.written else call
        call = self.definition.specialization_into(args, device, self._outs(stack))
        names = [self.definition.names[place] for place in call.places]
        if not set(names) <= set(self.names):  # a number that this schema leaves at its default
            return replace(call, schedule=None)
        places = (*map(self.names.index, names), *self.written.values())
        takes_all = not call.has_lists and places == (*range(len(stack)),)
        return replace(call, places=places, takes_all=takes_all)

    def _into_outs(self, call: Specialization, stack: Stack, device: Device) -> Sequence[Tensor]:
        """Write straight into the caller's tensors if that is safe, or else by way of new ones."""
        if call.schedule is not None:
            operands = call.operands(stack)
            outs: list[Any] = operands[self._first_out :]
            if can_write(outs, operands[: self._first_out], call.in_place):
                call.schedule.run(operands)
                return outs
        args = self._functional_args(stack)
        to = self._destination(call.plan, stack, args)
        call = self.definition.specialization(args, device)
        if to is not None and call.schedule is not None and not call.schedule.launches:
            to.tensors()  # the results have no elements, or none that are written
            return self._outs(stack)
        results = self.definition.compute(call, args, device)
        plan = replace(call.plan, results=tuple(r.descriptor for r in results), open_axes=())
        to = to or self._destination(plan, stack, args)
        assert to is not None
        to.store([result for place, result in enumerate(results) if place not in plan.masked])
        return self._outs(stack)

    def meta(self, op: Operator, keys: KeySet, stack: Stack) -> Returned:
        self._device(op, stack)
        try:
            args = self._functional_args(stack)
            plan = self.definition.plan(args)
            if plan.open_axes:
                found = self.definition.compute_open(plan, args, META)
                plan = replace(plan, results=tuple(r.descriptor for r in found), open_axes=())
            if to := self._destination(plan, stack, args):
                to.tensors()
                results = self._outs(stack)
            else:
                results = [new_tensor(result, META) for result in plan.results]
        except OpkitError as error:
            raise error.within(op.name) from None
        return results[0] if len(results) == 1 else self._several(plan, results)

    def select_backend(self, op: Operator, keys: KeySet, stack: Stack) -> Returned:
        """A factory has no tensor to bring a key, so its `device` argument names one."""
        return op.redispatch(KeySet.of(self._device(op, stack).key), stack)  # type: ignore[no-any-return]

    def explain(self, key: str, stack: Stack) -> Reasons:
        device = self._named_device(stack)
        if key == "BackendSelect":
            return Reasons(backend=device.key)
        args = self._functional_args(stack)
        plan = self.definition.plan(args)
        self._destination(plan, stack, args)
        if device is META:
            return Reasons(plan.why)
        call = self._specialize(stack, device)
        schedule = call.schedule or self.definition.specialization(args, device).schedule
        return Reasons(plan.why, call.library, call.why, schedule)

    def _several(self, plan: Plan, results: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        masked = () if self.written else plan.masked
        return tuple(None if place in masked else each for place, each in enumerate(results))

    def _outs(self, stack: Stack) -> list[Tensor]:
        return [stack[place] for place in self.written.values()]

    def _destination(self, plan: Plan, stack: Stack, args: Stack) -> Destination | None:
        """The caller's tensors, checked; None if there are none, or their shapes are not known."""
        if not self.written or plan.open_axes:
            return None
        self.definition.check_out(args)
        wanted = [place for place in range(len(plan.results)) if place not in plan.masked]
        outs = [*zip(self.written, self._outs(stack), strict=True)]
        results = [plan.results[place] for place in wanted]
        policy = self.definition.out_dtype
        return Destination(dict(outs[place] for place in wanted), results, policy, self.in_place)

    def _functional_args(self, stack: Stack) -> Stack:
        """An `out` schema may leave out arguments such as `dtype`, for which `out` speaks."""
        is_accumulator = self.definition.out_dtype == "accumulator"
        if not self.written or (self.in_place and not is_accumulator):
            return stack
        given = dict(zip(self.names, stack, strict=True))
        arguments = self.definition.schema.arguments
        if is_accumulator and given.get("dtype") is None:
            if "dtype" in given:  # `out` does not excuse an input that only `dtype` would
                self.definition.plan([given.get(a.name, a.default) for a in arguments])
            given["dtype"] = given[next(iter(self.written))].dtype
        return [given.get(a.name, a.default) for a in arguments]

    def _option(self, name: str, stack: Stack) -> object:
        return stack[self.names.index(name)] if name in self.names else None

    def _asks_for_other_memory(self, stack: Stack) -> bool:
        device = self._option("device", stack)
        return device not in (None, "cpu") or bool(self._option("pin_memory", stack))

    def _device(self, op: Operator, stack: Stack) -> Device:
        try:
            return self._named_device(stack)
        except OpkitError as error:
            raise error.within(op.name) from None

    def _named_device(self, stack: Stack) -> Device:
        if self._option("pin_memory", stack):
            raise UnsupportedError("opkit has no pinned memory; leave out 'pin_memory'.")
        if (named := self._option("device", stack)) is not None:
            return as_device(named)
        given = dict(zip(self.names, stack, strict=True))
        if self.definition.crosses_devices:
            target: Tensor = given[next(iter(self.written), self.names[0])]
            return target.storage.device
        tensors = [(name, tensor) for name, value in given.items() for tensor in tensors_in(value)]
        return common_device(tensors, list(self.written)) or CPU


def register(
    library: Library,
    definition: Computation[Any],
    out: str | None,
    in_place: bool | str,
    numbers_as_tensors: bool = False,
) -> Operator:
    """Define all the overloads, and return the functional one.

    `out` is the name of the `out=` overload, or its whole schema where that is irregular.
    `in_place` is True, or the in-place overload's name where it differs from the functional one's.
    """
    schemas = [definition.schema]
    if out is not None:
        schemas.append(out_schema(definition.schema, out))
    if in_place:
        schemas.append(in_place_schema(definition.schema, in_place))
    with library.all_or_nothing():
        ops = [_register(library, definition, schema, numbers_as_tensors) for schema in schemas]
    return ops[0]


def _register(
    library: Library, definition: Computation[Any], schema: Schema, numbers: bool
) -> Operator:
    overload = Overload(definition, schema)
    op = derive(library, schema, definition, numbers)
    kernels = {"CPU": overload.run, "Meta": overload.meta}
    if definition.has_cuda:
        kernels["CUDA"] = overload.any_device
    if definition.crosses_devices:
        kernels = {EXPLICIT: overload.any_device}
    elif "device" in overload.names:
        kernels["BackendSelect"] = overload.select_backend
    for key, kernel in kernels.items():
        impl_derived(library, op, kernel, key)
    return op


def _written(letter: str) -> Type:
    return Type("Tensor", alias=Alias((letter,), writes=True))


def out_schema(schema: Schema, overload_name: str) -> Schema:
    """The regular `out=` schema under that overload name, unless it is a whole schema already."""
    if "(" in overload_name:
        return parse_schema(overload_name)
    if schema.returns[0].type.kind == "List":
        outs = [Argument("out", Type("List", (_written("a"),)), kwarg_only=True)]
        return Schema(schema.name, overload_name, (*schema.arguments, *outs), ())
    types = [_written(chr(ord("a") + place)) for place in range(len(schema.returns))]
    names = ["out"] if len(types) == 1 else [f"out{place}" for place in range(len(types))]
    outs = [Argument(name, t, kwarg_only=True) for name, t in zip(names, types, strict=True)]
    returns = tuple(Argument("", type_) for type_ in types)
    return Schema(schema.name, overload_name, (*schema.arguments, *outs), returns)


def in_place_schema(schema: Schema, name: bool | str) -> Schema:
    """The regular in-place schema, under another overload name if given, or else a whole schema."""
    overload_name = name if isinstance(name, str) else schema.overload_name
    if "(" in overload_name:
        return parse_schema(overload_name)
    first, *rest = schema.arguments
    arguments = (replace(first, type=_written("a")), *rest)
    return Schema(f"{schema.name}_", overload_name, arguments, (Argument("", _written("a")),))
