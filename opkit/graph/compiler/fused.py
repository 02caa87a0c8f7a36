"""The operator of a fused node: a small graph of pointwise calls, which becomes one C++ loop."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.tensor import Tensor, new_tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.operator import Operator
from opkit.dispatch.parser import parse_schema
from opkit.dispatch.schema import Schema
from opkit.graph.compiler.caller import needs_dispatcher
from opkit.graph.compiler.loops import Fit, fit_loop
from opkit.graph.compiler.placeholders import placeholder, results_of
from opkit.graph.compiler.purity import is_stock
from opkit.graph.compiler.rewriting import is_a
from opkit.graph.ir import Graph
from opkit.graph.nodes import PULL, PUSH, Node, Value, substituted
from opkit.kernels import libraries

# Who compiles a graph is ready to wait for the compiler, so less work is enough than in one call.
WORTH_COMPILING = 4096
_MOST_FITS = 32
_SCHEMA = parse_schema("graph::fused(Tensor[] inputs) -> Tensor[]")


def is_compiled(numel: int) -> bool:
    """Whether tensors of this size call for the optimized library."""
    is_large = numel >= WORTH_COMPILING
    return numel > 0 and libraries.choose(libraries.WORTH_COMPILING * is_large)[0] == "optimized"


class Fused(Operator):
    """It is in no registry. Called on anything but plain CPU tensors, it makes its body's calls."""

    def __init__(self, body: Graph) -> None:
        self.body = body
        self.calls = [node for node in body.nodes if not is_a(node, PULL, PUSH)]
        names = [node.op_name.partition("::")[2].partition(".")[0] for node in self.calls]
        super().__init__(f"fused[{', '.join(names)}]")
        self._fits: dict[Hashable, Fit | None] = {}

    @property
    def schema(self) -> Schema:
        return _SCHEMA

    def __call__(self, /, *inputs: Any, **_: Any) -> list[Tensor]:
        is_plain = all(each.storage.device is CPU for each in inputs)
        if is_plain and not needs_dispatcher(inputs) and all(is_stock(n.op) for n in self.calls):
            fit = self.fit([each.descriptor for each in inputs])
            if fit and is_compiled(int(fit.results[0].numel)):
                results = [new_tensor(result, CPU) for result in fit.results]
                fit.launcher(*inputs, *fit.numbers, *results)
                return results
        return self.walk(inputs, lambda op, args, kwargs: tensors_in(op(*args, **kwargs)))

    def walk(self, inputs: Sequence[Tensor], call: Callable[..., list[Tensor]]) -> list[Tensor]:
        """The body's outputs, where `call(op, args, kwargs)` gives each node's."""
        tensors = {p.outputs[0]: each for p, each in zip(self.body.pulls, inputs, strict=True)}
        for node in self.calls:
            args, kwargs = substituted((node.arguments, node.attributes), Value, tensors.get)
            (tensors[node.outputs[0]],) = call(node.op, args, kwargs)
        return [tensors[push.inputs[0]] for push in self.body.pushes]

    def results_of(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Placeholders, with the strides that the calls one by one would give."""
        return self.walk(inputs, results_of)

    def fit(self, inputs: Sequence[TensorDescriptor]) -> Fit | None:
        """Nothing is compiled until the loop runs."""
        key = *[each.key for each in inputs], *[node.op.declaration for node in self.calls]
        fits = self._fits
        if key not in fits:
            fits = self._fits = {} if len(fits) >= _MOST_FITS else fits
            fits[key] = fit_loop(self.walk, [placeholder(each) for each in inputs])
        return fits[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.body,)

    def __repr__(self) -> str:
        return f"<operator {self.name}>"


def without_device(op: Operator, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A value has no device. The graph's is passed in when the node runs."""
    is_option = any(each.name == "device" and each.kwarg_only for each in op.schema.arguments)
    return {name: value for name, value in kwargs.items() if not is_option or name != "device"}


def fused_from(nodes: Sequence[Node], outputs: Sequence[Value]) -> tuple[Fused, list[Value]]:
    """The operator that computes these nodes' `outputs`, and the values that it takes."""
    body, inside = Graph(), set(nodes)
    inputs = list(dict.fromkeys(v for node in nodes for v in node.inputs if v.node not in inside))
    new = {v: body.pull(v.name, v.shape and v.shape.dtype, None).outputs[0] for v in inputs}
    for node in nodes:
        arguments, attributes = substituted((node.arguments, node.attributes), Value, new.get)
        (old,), attributes = node.outputs, without_device(node.op, attributes)
        (new[old],) = body.add(
            node.dialect, node.op, arguments, attributes=attributes, outputs=[old.name]
        ).outputs
    for old, twin in new.items():
        twin.shape = old.shape
    for value in outputs:
        body.push(value.name, new[value])
    return Fused(body), inputs
