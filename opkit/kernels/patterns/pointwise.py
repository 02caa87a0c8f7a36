"""The pointwise pattern: one expression for each element, in NumPy and optionally in C."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import broadcast
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, Device
from opkit.core.dims import SymDim
from opkit.core.dtypes import DType
from opkit.core.errors import SchemaError, UnsupportedError, ZeroDivisorError
from opkit.core.layouts import dense_strides
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.library import Library
from opkit.dispatch.lookup import resolve
from opkit.dispatch.operator import Operator
from opkit.dispatch.tracing import note_library
from opkit.kernels import libraries
from opkit.kernels.patterns import compiled, portable
from opkit.kernels.patterns.by_name import ByName
from opkit.kernels.patterns.definition import Gradients, Plan
from opkit.kernels.patterns.dtype_rules import DtypeRule
from opkit.kernels.patterns.ordering import pointwise_order
from opkit.kernels.patterns.outputs import Destination, OutDtype
from opkit.kernels.patterns.overloads import Computation, register
from opkit.kernels.patterns.shortcuts import Fitted

Expression: TypeAlias = str | Callable[..., str | None] | None


class Pointwise(Computation):
    divisor: int | None = None  # the place of an argument that may hold no integer 0
    rounded: Sequence[str] = ()
    wide_numbers = False
    keeps_order = True

    def __init__(
        self,
        schema: str,
        dtype: DtypeRule | Callable[..., DtypeRule],
        numpy: Callable[..., Any],
        c: Expression,
        check: Callable[..., None] | None,
        grad: Gradients | None,
    ) -> None:
        super().__init__(schema, grad)
        if len(self.schema.returns) != 1:
            raise SchemaError(f"{self.schema.full_name}: a pointwise operator returns one Tensor.")
        self.dtype = self.by_name(dtype if callable(dtype) else lambda: dtype, "dtype rule")
        self.numpy = numpy
        self._tells_result = inspect.isfunction(numpy) and "result" in _keyword_only(numpy)
        self.c = self.by_name(c, "C expression", "result") if callable(c) else c
        self.has_cuda = c is not None
        self.check = check and self.by_name(check, "check", "result")
        rules = [rule for rule in (self.dtype, self.c, self.check) if isinstance(rule, ByName)]
        asked = {name for rule in rules for name in rule.places}
        # A number's value counts only if a rule looks at it, so x * 0.1 and x * 0.2 share a plan.
        self.any_value = {
            place
            for place, argument in enumerate(self.schema.arguments)
            if argument.name not in asked or argument.type.kind == "Tensor"
        }

    def rule(self, values: list[Any]) -> Plan:
        rule = self.dtype(values)
        common, why = rule.common(self.schema, values)
        tensors = [value for value in values if isinstance(value, TensorDescriptor)]
        shape = broadcast(*(tensor.lens for tensor in tensors))
        strides = dense_strides(shape, pointwise_order(shape, tensors if self.keeps_order else []))
        result = TensorDescriptor(rule.result(0, common), shape, strides=strides)
        if self.check:
            self.check([*values, result])
        if dtypes.widened(common) != common:
            why += "; the arithmetic is done in float32"
        if result.dtype != common:
            why += f"; the result is always {result.dtype}"
        casts = [self._casts(*pair, rule, common) for pair in zip(self.names, values, strict=True)]
        # One fixed expression has no way to see an option, or that an argument is absent.
        c = self.c([*values, result]) if callable(self.c) else self.c if all(casts) else None
        return Plan((result,), common, why, {"casts": casts, "c": c})

    def _casts(self, name: str, value: Any, rule: DtypeRule, common: DType) -> tuple[DType, ...]:
        """The dtypes that an argument passes through on its way into the expression."""
        if not isinstance(value, TensorDescriptor | int | float | SymDim):
            return ()  # an option, such as a rounding mode
        if name in rule.fixed:
            return (dtypes.widened(rule.fixed[name][0]),)
        compute, operands = dtypes.widened(common), rule.operand_names(self.schema)
        if compute == common or name not in (*operands, *self.rounded):
            return (compute,)
        as_tensor = isinstance(value, TensorDescriptor) and (value.lens or name != operands[-1])
        if self.wide_numbers and not as_tensor:
            return (compute,)
        return (common, compute)  # rounded first, or half(0.1) == 0.1 would be false

    def library(self, plan: Plan, args: Stack) -> tuple[str, str]:
        if plan.notes["c"] is None:
            return super().library(plan, args)
        return libraries.choose(plan.results[0].numel)  # type: ignore[arg-type]

    @np.errstate(all="ignore")  # overflow and NaN are results here, as in PyTorch, not warnings
    def run(self, plan: Plan, args: Stack, to: Destination, device: Device) -> Sequence[Tensor]:
        if self._divides_integers(plan):
            self._check_divisor(plan, args)
        library = self.library(plan, args)[0]
        note_library(library)
        if library == "optimized":
            return compiled.run(self.names, plan, args, to)
        array = np.asarray(self._numpy(plan)(*map(portable.operand, args, plan.notes["casts"])))
        if array.shape != plan.results[0].lens:
            array = portable.stretched(array, plan.results[0])
        return to.store([array], device)

    def _numpy(self, plan: Plan) -> Callable[..., Any]:
        return partial(self.numpy, result=plan.results[0]) if self._tells_result else self.numpy

    def fitted(self, plan: Plan, args: Stack, outs: Sequence[TensorDescriptor]) -> Fitted | None:
        if self._divides_integers(plan) or not plan.results[0].numel:
            return None
        if self.library(plan, args)[0] == "optimized":
            return compiled.fitted(self.names, plan, args, outs[0])
        is_exact = outs[0].dtype == plan.results[0].dtype
        return portable.fitted(self._numpy(plan), plan, args) if is_exact else None

    def why_not_cuda(self, plan: Plan, args: Stack, device: Device) -> str | None:
        if plan.notes["c"] is None:
            return "the operator has no C expression for this call"
        return super().why_not_cuda(plan, args, device)

    @np.errstate(all="ignore")
    def run_cuda(
        self, plan: Plan, args: Stack, to: Destination, device: Device
    ) -> Sequence[Tensor]:
        from opkit.kernels.patterns import on_device

        if self._divides_integers(plan):
            self._check_divisor(plan, args)
        # Numbers and 0-dim CPU tensors are converted here, and go to the kernel by value.
        pairs = zip(args, plan.notes["casts"], strict=True)
        inputs = [
            a if _is_on_device(a) else portable.operand(a, casts) for a, casts in pairs if casts
        ]
        return on_device.run_pointwise(compiled.step_of(self.names, plan), inputs, to, device)

    def _divides_integers(self, plan: Plan) -> bool:
        return self.divisor is not None and plan.common not in dtypes.FLOATS

    def _check_divisor(self, plan: Plan, args: Stack) -> None:
        """A pass of its own, since a loop that stopped at the 0 would leave `out` half written."""
        place: Any = self.divisor
        if plan.results[0].numel and _holds_zero(args[place], plan.notes["casts"][place]):
            raise ZeroDivisorError(
                f"'{self.names[place]}' holds a 0 as {plan.common}, and integers cannot be divided "
                "by 0."
            )


def _keyword_only(function: Callable[..., Any]) -> Sequence[str]:
    code = function.__code__
    return code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.storage.device is not CPU


def _holds_zero(value: Any, casts: tuple[DType, ...]) -> bool:
    if _is_on_device(value):
        from opkit.kernels.cuda.teams import finds

        return finds("AnyZero", value, casts[-1])
    return not portable.operand(value, casts).all()


def pointwise(
    library: Library,
    schema: str,
    dtype: DtypeRule | Callable[..., DtypeRule],
    numpy: Callable[..., Any],
    c: Expression = None,
    *,
    grad: Gradients | None = None,
    check: Callable[..., None] | None = None,
    out: str | None = "out",
    out_dtype: OutDtype = "castable",
    in_place: bool | str = True,
    wide_numbers: bool = False,
    rounded: Sequence[str] = (),
    keeps_order: bool = True,
    divisor: str | None = None,
) -> Operator:
    """Define a pointwise operator, with broadcasting, promotion and any strides.

    `numpy` gets the arguments in order, tensors and numbers alike as arrays of the compute dtype,
    and the descriptor of the result if it has a keyword-only parameter `result`.
    `c` is a pure C expression over the same, by name; `T` is that dtype, and `ok::exp` and its kin
    in the prelude are the only functions. It gives both the optimized and the CUDA kernel. `check`
    may refuse a call by its descriptors and options. `dtype` and `c` may be functions that pick
    the rule and the expression by the same.

    With `wide_numbers`, a number, or a last operand that is 0-dim, is not rounded to a 16-bit
    float first, where 1e5 would be infinite. Options such as `alpha` are not either, unless
    `rounded` names them. Without `keeps_order`, the result is contiguous. `divisor` names an
    argument in which an integer 0 is refused.
    """
    definition = Pointwise(schema, dtype, numpy, c, check, grad)
    definition.out_dtype = out_dtype
    definition.wide_numbers = wide_numbers
    definition.keeps_order = keeps_order
    definition.rounded = rounded
    if unknown := {divisor, *rounded} - {None, *definition.names}:
        raise SchemaError(f"{definition.schema.full_name} has no argument {unknown.pop()!r}.")
    definition.divisor = None if divisor is None else definition.names.index(divisor)
    arguments = definition.schema.arguments
    is_binary = sum(argument.type.kind == "Tensor" for argument in arguments) > 1
    in_place = in_place if arguments and arguments[0].type.kind == "Tensor" else False
    return register(library, definition, out, in_place, numbers_as_tensors=is_binary)


def generated_source(op: Any, /, *args: Any, **kwargs: Any) -> str:
    """The C++ that the optimized library generates for a functional call. Nothing is compiled."""
    operator, stack = resolve(op, args, kwargs)
    definition = getattr(operator.definition, "definition", None)
    if isinstance(definition, Pointwise):
        stack = stack[: len(definition.names)]
        plan = definition.plan(stack)
        if plan.notes["c"] is not None:
            return compiled.launcher(definition.names, plan, stack, plan.results[0]).source
    raise UnsupportedError(f"{operator.name} has no C expression to generate a kernel from.")
