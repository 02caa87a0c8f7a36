"""Asking PyTorch about one call: what it consists of, and whether it returns a view.

A call is decomposed by tracing one of PyTorch's own rules for it, on new fake tensors. Their
symbols belong to a new shape environment, so the user's program learns nothing from the trace.
Where the rule branches on a length, the traced graph asserts that the same branch applies.
"""

import logging
import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from opkit.graph.dialects.torch_export.aliasing import Example
from opkit.graph.dialects.torch_export.calls import Call
from opkit.graph.dialects.torch_export.rules import Rule, has_kernel, is_composite, rules_for


class Autocast(NamedTuple):
    """An enabled `torch.autocast` block."""

    device: str
    dtype: torch.dtype

    def may_cast(self, call: Call) -> bool:
        """Whether it may cast the operands of the call, or of one that the call makes."""
        tensors = (x.example for x in call.operands if isinstance(x.example, torch.Tensor))
        if not any(x.is_floating_point() and x.device.type == self.device for x in tensors):
            return False
        is_new = not any(each.alias_info for each in call.op._schema.returns)
        has_policy = has_kernel(call.op, f"Autocast{self.device.upper()}")
        return has_policy or (is_new and is_composite(call.op))


class Decomposer:
    """It remembers its answers, since the layers of a model repeat the same calls."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, fx.GraphModule | None] = {}
        self._expressions: dict[Hashable, int] = {}  # numbered, since they are slow to print
        self._aliases: dict[Hashable, list[int | None]] = {}

    def decompositions(self, call: Call) -> Iterator[fx.GraphModule]:
        """Graphs that do what the call does. Each takes its operands."""
        for place, rule in enumerate(rules_for(call.op)):
            if module := self._remembered(place, rule, call, None):
                yield module

    def with_casts(self, call: Call, autocast: Autocast) -> fx.GraphModule | None:
        """The graph of the call inside an autocast block."""
        return self._remembered(None, call.op, call, autocast)

    def _remembered(
        self, place: int | None, rule: Rule, call: Call, autocast: Autocast | None
    ) -> fx.GraphModule | None:
        key = place, autocast, self._key(call)
        if key not in self._traces:
            try:
                with quiet():
                    self._traces[key] = _trace(rule, call, autocast)
            except Exception:  # a rule may be the user's, and PyTorch's refuse in many ways
                self._traces[key] = None
        return self._traces[key]

    def viewed_operands(self, call: Call) -> list[int | None]:
        """For each result, the place of the operand whose memory it shares.

        Schemas do not tell: `reshape` may copy, and `dropout` may return its input.
        """
        if not is_composite(call.op) and "unsafe" not in call.name:
            return []
        if (key := self._key(call)) not in self._aliases:
            self._aliases[key] = _viewed_operands(call)
        return self._aliases[key]

    def _key(self, call: Call) -> Hashable:
        given = call.with_operands([self._described(each.example) for each in call.operands])
        return call.op, repr([given.args, given.kwargs])  # as text, 1 differs from 1.0 and True

    def _described(self, example: Example) -> object:
        if isinstance(example, torch.Tensor):
            numbers = [*example.shape, *example.stride()]
            return example.dtype, example.device, [*map(self._described, numbers)]
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            known, expr = self._expressions, (example.node.shape_env, example.node.expr)
            return f"s{known.setdefault(expr, len(known))}"
        return example


@contextmanager
def quiet() -> Iterator[None]:
    """PyTorch warns of its own deprecations, and logs errors that it goes on to raise."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _viewed_operands(call: Call) -> list[int | None]:
    examples = [each.example for each in call.operands]
    tensors = {n: each for n, each in enumerate(examples) if isinstance(each, torch.Tensor)}
    if not tensors:
        return []
    mode: FakeTensorMode = next(iter(tensors.values())).fake_mode  # type: ignore[attr-defined]
    shape_env, (op, args, kwargs) = mode.shape_env or ShapeEnv(), call.with_operands(examples)
    # The C++ kernels are the ones that a run uses, but some cannot take symbolic lengths.
    for kernels in (nullcontext, enable_python_dispatcher):
        with (
            suppress(Exception),
            kernels(),
            quiet(),
            mode,
            torch.no_grad(),
            shape_env.suppress_guards(),
            shape_env.ignore_fresh_unbacked_symbols(),
        ):
            results = op(*args, **kwargs)
            return [
                next((n for n, each in tensors.items() if _shares_memory(result, each)), None)
                for result in (results if isinstance(results, list | tuple) else [results])
            ]
    return []


def _shares_memory(result: object, operand: torch.Tensor) -> bool:
    return (
        isinstance(result, torch.Tensor) and result.untyped_storage() is operand.untyped_storage()
    )


def _trace(rule: Rule, call: Call, autocast: Autocast | None) -> fx.GraphModule:
    def function(*operands: object) -> object:
        _, args, kwargs = call.with_operands(list(operands))
        with torch.autocast(*autocast, cache_enabled=False) if autocast else nullcontext():
            results = rule(*args, **kwargs)
        return list(results) if isinstance(results, tuple) else results  # FX would keep its names

    fakes = _Fakes()
    with fakes.shape_env.ignore_fresh_unbacked_symbols():
        operands = [fakes.like(each.example) for each in call.operands]
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        fakes.mode,
        enable_python_dispatcher(),
        _ignore_backend_decomps(),  # such as oneDNN's LSTM
        sdpa_kernel(SDPBackend.MATH),
        # Or working out strides would assert that no length is 1.
        symbolic_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
    ):
        module: fx.GraphModule = make_fx(function)(*operands)
    module.graph.eliminate_dead_code()
    _add_assertions(module.graph, fakes, call.op)
    return module


class _Fakes:
    """Makes examples like the program's, with a new symbol for each of its expressions."""

    def __init__(self) -> None:
        self.shape_env = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.shape_env, allow_non_fake_inputs=True)
        self._numbers: dict[sympy.Expr, torch.SymInt] = {}
        self.operands: list[list[sympy.Expr | None]] = []  # the symbol of each axis, or the number

    def like(self, example: Example) -> Example:
        is_tensor = isinstance(example, torch.Tensor)
        numbers = [self._number(n, is_tensor) for n in (example.shape if is_tensor else [example])]
        self.operands.append([n.node.expr if hasattr(n, "node") else None for n in numbers])
        if not is_tensor:
            return numbers[0]
        with self.mode:
            return torch.empty(numbers, dtype=example.dtype, device=example.device)

    def _number(self, example: Example, is_length: bool) -> Example:
        if isinstance(example, torch.SymFloat):
            return self.shape_env.create_unbacked_symfloat()
        if isinstance(example, torch.SymBool):
            return self.shape_env.create_unbacked_symbool()
        if not isinstance(example, torch.SymInt):
            return example
        if (expr := example.node.expr).is_Integer:
            return int(expr)
        if expr not in self._numbers:
            is_positive = is_length or statically_known_true(example >= 1)
            self._numbers[expr] = self._symbol(example.node.hint, is_positive)
        return self._numbers[expr]

    def _symbol(self, hint: int | None, is_length: bool) -> Example:
        """As in export, a length is traced as 2 or more. Any other int may even be negative."""
        shape_env, source = self.shape_env, ConstantSource(f"n{len(self._numbers)}")
        if hint is None:
            number = shape_env.create_unbacked_symint()
            torch._check(not is_length or number >= 0)  # type: ignore[no-untyped-call]
            return number
        is_long = is_length and hint >= 2
        create = shape_env.create_symbol if is_long else shape_env.create_unspecified_symbol
        return shape_env.create_symintnode(create(hint, source, DimDynamic.DYNAMIC), hint=hint)


def _rounding(function: Callable[[float], int]) -> Any:
    return staticmethod(lambda x, dtype: x.tracer.create_proxy("call_function", function, (x,), {}))


class _OnProxies(PythonReferenceAnalysis):
    """Writes an expression into an FX graph. PyTorch's own version cannot round a proxy."""

    trunc_to_int, round_to_int = _rounding(math.trunc), _rounding(round)
    floor_to_int, ceil_to_int = _rounding(math.floor), _rounding(math.ceil)


def _add_assertions(graph: fx.Graph, fakes: _Fakes, op: OpOverload) -> None:
    """Assert at the start of the graph all that the trace assumed about its operands."""
    deferred = fakes.shape_env.deferred_runtime_asserts.values()
    assumed = [guard.expr for guard in fakes.shape_env.guards]
    assumed += [each.expr for group in deferred for each in group]
    tracer, inputs = fx.proxy.GraphAppendingTracer(graph), graph.find_nodes(op="placeholder")
    message = f"PyTorch decomposes {op._name} in another way at these sizes"
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        numbers: dict[sympy.Symbol, Any] = {}
        for node, symbols in zip(inputs, fakes.operands, strict=True):
            is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
            for axis, symbol in enumerate(symbols):
                if symbol is not None and symbol not in numbers:
                    size = torch.ops.aten.sym_size.int
                    number = graph.call_function(size, (node, axis)) if is_tensor else node
                    numbers[symbol] = fx.Proxy(number, tracer)
        for expr in dict.fromkeys(assumed):
            if expr.free_symbols and expr.free_symbols <= numbers.keys():
                holds = sympy_interp(_OnProxies, numbers, expr)
                graph.call_function(torch.ops.aten._assert_scalar.default, (holds.node, message))
