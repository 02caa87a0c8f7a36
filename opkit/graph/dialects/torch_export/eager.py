"""Running an exported program in PyTorch call by call, to learn each value that its graph has."""

from collections.abc import Callable, Mapping

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import dlpack

from opkit.core.creation import from_dlpack
from opkit.core.dtypes import Array
from opkit.core.errors import ArgumentError, GraphError
from opkit.core.tensor import Tensor
from opkit.graph.dialects.torch_export.calls import plain, why_not_held

Keep = Callable[[str, Array], None]
_BLOCKS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def record_values(
    program: ExportedProgram, inputs: Mapping[str, Tensor], state: Mapping[str, Tensor], keep: Keep
) -> tuple[list[tuple[str, str]], list[tuple[str, tuple[int, ...], str]]]:
    """Give `keep` each value, under the name that `from_torch` gives it. The program is unchanged.

    Returns each output's name with that of its value, and each weight's name, shape and dtype.
    """
    stored = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    arguments, weights, buffers = [], [], {}
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        example, target = node.meta.get("val"), str(spec.target)
        if spec.kind == InputKind.USER_INPUT:
            given = _input(node.name, example, inputs)
        elif target in state:
            given = buffers[target] = _copy(state[target], example)
        elif isinstance(given := stored.get(target), torch.Tensor):
            weights.append((node.name, tuple(given.shape), plain(given.dtype)))
            given = given if spec.kind == InputKind.PARAMETER else given.clone()
        arguments.append(given)
    recorder = _Recorder(program.graph_module, keep, set())
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            results = recorder.run(*arguments)
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        raise GraphError(f"PyTorch cannot run the program: {error}") from None
    returned = []
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT and result is not None:
            returned.append(torch.as_tensor(result))
        elif spec.target in buffers:
            buffers[spec.target] = result
    # A graph's output is named after its value, which may be a view or a copy of the program's.
    named = {f"output {place}": result for place, result in enumerate(returned)} | buffers
    for name, result in named.items():
        recorder.record(f"the program's {name}", result)
    return [(name, f"the program's {name}") for name in named], weights


def _input(name: str, example: object, inputs: Mapping[str, Tensor]) -> object:
    if not isinstance(example, torch.Tensor | torch.SymInt):
        return example
    if name not in inputs:
        raise ArgumentError(
            f"the program takes {name!r}, but the graph takes {[*inputs]}.\n"
            "Compare a graph with the program that it came from."
        )
    return (
        _copy(inputs[name], example) if isinstance(example, torch.Tensor) else inputs[name].item()
    )


def _copy(tensor: Tensor, example: torch.Tensor) -> torch.Tensor:
    return dlpack.from_dlpack(tensor.detach().clone()).to(example.device, example.dtype)


class _Recorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, keep: Keep, seen: set[str]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._keep, self._seen = keep, seen

    def run_node(self, n: fx.Node) -> object:
        if n.op == "call_function" and getattr(n.target, "__name__", "") in _BLOCKS:
            args, kwargs = self.fetch_args_kwargs_from_env(n)
            return n.target(*map(self._recorded, args), **kwargs)  # type: ignore[operator]
        result = super().run_node(n)
        if n.op == "call_function" and isinstance(result, list | tuple):
            for place, each in enumerate(each for each in result if each is not None):
                self.record(f"{n.name}.{place}", each)
        elif n.op == "call_function":
            self.record(n.name, result)
        return result

    def _recorded(self, argument: object) -> object:
        if isinstance(argument, fx.GraphModule):
            return _Recorder(argument, self._keep, self._seen).run
        return argument

    def record(self, name: str, result: object) -> None:
        """It keeps a copy, since a later call may write to the tensor."""
        if isinstance(result, torch.Tensor) and name not in self._seen and not why_not_held(result):
            self._seen.add(name)
            self._keep(name, from_dlpack(result.detach().resolve_neg().cpu().clone()).numpy())
