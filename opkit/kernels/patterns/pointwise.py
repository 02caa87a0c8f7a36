"""The pointwise pattern: one expression for each element, in NumPy and optionally in C."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from opkit.backends.cpu.loops import LoopLaunch
from opkit.backends.launch import (
    Buffer,
    CheckLaunch,
    Declined,
    NumpyLaunch,
    Operand,
    Schedule,
    as_array,
)
from opkit.backends.loop_ir import Parameter, Step, single_step
from opkit.core import dtypes
from opkit.core.conditions import broadcast
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dims import SymDim, hint
from opkit.core.dtypes import Array, DType
from opkit.core.errors import SchemaError, ShapeError, UnsupportedError, ZeroDivisorError
from opkit.core.layouts import dense_strides
from opkit.dispatch.binding import Stack
from opkit.dispatch.definition import Tag
from opkit.dispatch.library import Library
from opkit.dispatch.lookup import resolve
from opkit.dispatch.operator import Operator
from opkit.kernels import elementwise, libraries
from opkit.kernels.cuda.reduce import search
from opkit.kernels.libraries import CUDA, PORTABLE
from opkit.kernels.numbers import converted, number_array
from opkit.kernels.patterns.computation import Computation
from opkit.kernels.patterns.definition import ByName, Gradients, Plan
from opkit.kernels.patterns.dtype_rules import DtypeRule
from opkit.kernels.patterns.ordering import pointwise_order
from opkit.kernels.patterns.outputs import OutDtype
from opkit.kernels.patterns.overloads import register

Expression: TypeAlias = str | Callable[..., str | None] | None
Casts: TypeAlias = tuple[DType, ...]


@dataclass(frozen=True)
class PointwisePlan(Plan):
    # For each argument, the dtypes that it passes through on its way into the expression. An option
    # such as a rounding mode has none. The others are the operands.
    casts: tuple[Casts, ...] = ()
    step: Step | None = None  # the C expression, if the operator has one for this call

    @property
    def operand_places(self) -> list[int]:
        return [place for place, casts in enumerate(self.casts) if casts]


class Pointwise(Computation[PointwisePlan]):
    divisor: int | None = None  # the place of an argument that may hold no integer 0
    rounded: Sequence[str] = ()
    wide_numbers = False
    keeps_order = True

    def __init__(
        self,
        schema: str,
        dtype: DtypeRule | Callable[..., DtypeRule],
        numpy: Callable[..., ArrayLike],
        c: Expression,
        check: Callable[..., None] | None,
        grad: Gradients | None,
    ) -> None:
        # A C expression can do nothing but compute, whoever wrote it.
        super().__init__(schema, grad, {Tag.pointwise, Tag.pure} if c else {Tag.pointwise})
        if len(self.schema.returns) != 1:
            raise SchemaError(f"{self.schema.full_name}: a pointwise operator returns one Tensor.")
        self.dtype = self.by_name(dtype if callable(dtype) else lambda: dtype, "dtype rule")
        self.numpy = numpy
        self._tells_result = inspect.isfunction(numpy) and "result" in _keyword_only(numpy)
        self.c = self.by_name(c, "C expression", "result") if callable(c) else c
        self.has_optimized = self.has_cuda = c is not None
        self.check = check and self.by_name(check, "check", "result")
        rules = [rule for rule in (self.dtype, self.c, self.check) if isinstance(rule, ByName)]
        asked = {name for rule in rules for name in rule.places}
        # A number's value counts only if a rule looks at it, so x * 0.1 and x * 0.2 share a plan.
        self.any_value = {
            place
            for place, argument in enumerate(self.schema.arguments)
            if argument.name not in asked or argument.type.kind == "Tensor"
        }

    def rule(self, values: Stack) -> PointwisePlan:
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
        c = self.c([*values, result]) if callable(self.c) else self.c
        if isinstance(self.c, str) and not all(casts):
            c = None  # one fixed expression cannot see an option, or that an argument is absent
        operands = [(name, each) for name, each in zip(self.names, casts, strict=True) if each]
        parameters = tuple(Parameter(name, k, each) for k, (name, each) in enumerate(operands))
        step = None if c is None else Step(c, parameters, dtypes.widened(common), result.dtype)
        return PointwisePlan((result,), common, why, casts=tuple(casts), step=step)

    def _casts(self, name: str, value: object, rule: DtypeRule, common: DType) -> Casts:
        if not isinstance(value, TensorDescriptor | int | float | SymDim):
            return ()
        if name in rule.fixed:
            return (dtypes.widened(rule.fixed[name][0]),)
        compute, operands = dtypes.widened(common), rule.operand_names(self.schema)
        if compute == common or name not in (*operands, *self.rounded):
            return (compute,)
        as_tensor = isinstance(value, TensorDescriptor) and (value.lens or name != operands[-1])
        if self.wide_numbers and not as_tensor:
            return (compute,)
        return (common, compute)  # rounded first, or half(0.1) == 0.1 would be false

    def cpu_library(self, plan: PointwisePlan, args: Stack) -> tuple[str, str]:
        if plan.step is None:
            return super().cpu_library(plan, args)
        return libraries.choose(hint(plan.results[0].numel))

    def operand_places(self, library: str, plan: PointwisePlan, args: Stack) -> list[int]:
        for value in args:
            if isinstance(value, SymDim):
                number_array(value)  # which refuses it
        return plan.operand_places

    def add_launches(
        self, library: str, schedule: Schedule, plan: PointwisePlan, args: Stack, outs: list[Buffer]
    ) -> None:
        inputs, (out,) = [args[place] for place in plan.operand_places], outs
        if library == CUDA and plan.step is None:
            raise Declined("the operator has no C expression for this call")
        if self.divides_integers(plan) and out.numel:
            self._check_divisor(schedule, plan, args)
        if library == PORTABLE:
            schedule.add(NumpyLaunch("NumPy", (*inputs, out), self._portable(plan, args, out)))
        elif plan.step is not None:
            loop = single_step(plan.step, [each.dtype for each in inputs], out.dtype)
            elementwise.run_loop(schedule, loop, *inputs, out)

    def _portable(self, plan: PointwisePlan, args: Stack, out: Buffer) -> Callable[..., None]:
        """The function of the operands and `out` that evaluates the NumPy expression."""
        (result,), casts = plan.results, plan.casts
        numpy = partial(self.numpy, result=result) if self._tells_result else self.numpy
        pairs = list(zip(args, casts, strict=True))
        # For a small tensor the expression is the least of the cost, so all else is settled here.
        is_plain = all(each and each == (x.dtype,) for x, each in pairs)
        rounds_as_numpy = out.dtype == result.dtype and out.dtype in (
            dtypes.float32,
            dtypes.float64,
        )

        def evaluate(arrays: list[Array]) -> None:
            target = arrays.pop()
            if not is_plain:
                given = iter(arrays)
                arrays = [converted(next(given), each) if each else x for x, each in pairs]
            found = numpy(*arrays)
            if not rounds_as_numpy:
                found = dtypes.cast(dtypes.cast(np.asarray(found), result.dtype), out.dtype)
            try:  # an expression need not use every operand, so what it gives may broadcast
                target[...] = found
            except ValueError:
                problem = f"its kernel gave shape {np.shape(found)}, not {out.lens}."
                raise ShapeError(problem) from None

        return evaluate

    def divides_integers(self, plan: Plan) -> bool:
        """Whether a 0 among the divisor's elements must be refused."""
        return self.divisor is not None and plan.common not in dtypes.FLOATS

    def _check_divisor(self, schedule: Schedule, plan: PointwisePlan, args: Stack) -> None:
        """A launch of its own: a loop that stopped at the 0 would leave `out` half written."""
        assert self.divisor is not None
        name, divisor, casts = (
            self.names[self.divisor],
            args[self.divisor],
            plan.casts[self.divisor],
        )
        is_on_gpu = schedule.device is not CPU and divisor.home == "device"

        @np.errstate(all="ignore")
        def check(value: Operand) -> None:
            if value if is_on_gpu else not converted(as_array(value), casts).all():
                raise ZeroDivisorError(
                    f"'{name}' holds a 0 as {plan.common}, and integers cannot be divided by 0."
                )

        # A GPU searches for the 0 itself, and the host reads only its answer.
        if is_on_gpu:
            found = search(schedule, "AnyZero", divisor, casts[-1])
            schedule.call("check the divisor", check, found)
        else:
            schedule.add(CheckLaunch("check the divisor", (divisor,), check))


def _keyword_only(function: Callable[..., object]) -> Sequence[str]:
    code = function.__code__
    return code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]


def pointwise(
    library: Library,
    schema: str,
    dtype: DtypeRule | Callable[..., DtypeRule],
    numpy: Callable[..., ArrayLike],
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
    checks_numbers: bool = False,
) -> Operator:
    """Define a pointwise operator, with broadcasting, promotion and any strides.

    `numpy` gets the arguments in order, tensors and numbers alike as arrays of the compute dtype,
    and the descriptor of the result if it has a keyword-only parameter `result`.
    `c` is a pure C expression over the same, by name; `T` is that dtype, and `ok::exp` and its kin
    in the prelude are the only functions. It gives both the optimized and the CUDA kernel. `check`
    may refuse a call by its descriptors and options. `dtype` and `c` may be functions that pick
    the rule and the expression by the same. `out` and `in_place` give those overloads' names or
    whole schemas, and None or False leaves one out.

    With `wide_numbers`, a number, or a last operand that is 0-dim, is not rounded to a 16-bit
    float first, where 1e5 would be infinite. Options such as `alpha` are not either, unless
    `rounded` names them. Without `keeps_order`, the result is contiguous. `divisor` names an
    argument in which an integer 0 is refused. With `checks_numbers`, `check` runs for each value
    of a number that is given for a tensor, and not once for all numbers of its type.
    """
    definition = Pointwise(schema, dtype, numpy, c, check, grad)
    definition.out_dtype = out_dtype
    definition.wide_numbers = wide_numbers
    definition.keeps_order = keeps_order
    definition.rounded = rounded
    if checks_numbers:
        definition.any_value = set()
    if unknown := {divisor, *rounded} - {None, *definition.names}:
        raise SchemaError(f"{definition.schema.full_name} has no argument {unknown.pop()!r}.")
    definition.divisor = None if divisor is None else definition.names.index(divisor)
    arguments = definition.schema.arguments
    is_binary = sum(argument.type.kind == "Tensor" for argument in arguments) > 1
    in_place = in_place if arguments and arguments[0].type.kind == "Tensor" else False
    return register(library, definition, out, in_place, numbers_as_tensors=is_binary)


def generated_source(op: object, /, *args: object, **kwargs: object) -> str:
    """The C++ that the optimized library generates for a functional call. Nothing is compiled."""
    operator, stack = resolve(op, args, kwargs)
    definition = operator.definition
    plan = (
        definition.plan(stack[: len(definition.names)])
        if isinstance(definition, Pointwise)
        else None
    )
    if plan is None or plan.step is None:
        raise UnsupportedError(f"{operator.name} has no C expression to generate a kernel from.")
    schedule = Schedule(CPU)
    inputs = [schedule.operand(stack[place]) for place in plan.operand_places]
    out = schedule.operand(plan.results[0])
    loop = single_step(plan.step, [each.dtype for each in inputs], out.dtype)
    return LoopLaunch(loop.name, (*inputs, out), loop).source
