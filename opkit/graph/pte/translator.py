"""Translating a method's instructions into nodes.

Numbers that follow from constants are worked out on the way. So a loop over a fixed length is
unrolled, and a jump that depends on an input becomes a `cond` node with a graph for each branch.
"""

import operator
from collections.abc import Sequence

from opkit.core.creation import tensor
from opkit.core.errors import OpkitError, UnsupportedError
from opkit.dispatch.definition import Tag
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.graph.dialects.aten import COND, add_check
from opkit.graph.dialects.out_call import OUT_CALL
from opkit.graph.ir.graph import Fixed, Graph, numbered_names, running_order
from opkit.graph.ir.nodes import ASSERT, ASSERT_SHAPE, ATEN, Value, as_value, short_name
from opkit.graph.ir.shapes import NUMBER
from opkit.graph.pte.calls import Call, functional_call, is_in_place, why_missing
from opkit.graph.pte.flatbuffer import Damaged
from opkit.graph.pte.memory import Memory, Operand, why_foreign
from opkit.graph.pte.method import (
    DelegateCall,
    JumpIfFalse,
    KernelCall,
    Method,
    Move,
    TensorSpec,
)
from opkit.graph.pte.quantized import add_quantized

_MOST_UNROLLED = 20_000  # instructions, over all the loops of a method
_MOST_NESTED = 32  # branches
_PRIM = "executorch_prim::"
_UNARY = ("neg", "ceil", "round", "trunc", "sym_float", "sym_int", "sym_not")
_COMPARISONS = ("eq", "lt", "le", "gt", "ge")
_BINARY = ("add", "sub", "mul", "floordiv", "truediv", "mod", "sym_min", "sym_max", *_COMPARISONS)
_COUNTING = {"sym_add": operator.add, "sym_sub": operator.sub, "sym_eq": operator.eq}


class Translator:
    """Adds a method's nodes to `graph`, and notes what its memory plan and its sizes need."""

    def __init__(self, method: Method, graph: Graph) -> None:
        self.method, self.graph = method, graph
        self.fixed: dict[str, Fixed] = {}  # the inputs that are no tensors
        self.bounds: dict[str, TensorSpec] = {}  # the others
        self.planned: dict[Value, TensorSpec] = {}  # the `out` of each kernel call
        self.names: dict[int, str] = {}
        self.made: dict[int, list[int]] = {}  # by step
        self._same: dict[int, int] = {}  # an in-place call's result is its first argument
        self._rows: dict[int, tuple[int, list[Value]]] = {}  # that loops collect, with the step
        self._stacked: dict[Value, int] = {}  # their number. The file calls the result dynamic
        self._effects: dict[Graph, list[Value]] = {}  # of unknown nodes, which may write anywhere
        self._first_input = min(method.inputs, default=len(method.values))
        self._steps_left = len(method.instructions) + _MOST_UNROLLED

        memory = Memory(method, graph)
        for place, index in enumerate(method.inputs):
            self._input(memory, f"input_{place}", index)
        self._run(memory, 0, len(method.instructions), 0)
        for place, index in enumerate(method.outputs):
            if (found := memory.read(index)) is not None:
                graph.push(f"output_{place}", _as_value(memory, found))
        self.state = list(memory.state)
        for index, pull in memory.state.items():
            self.names[index] = pull.name
            graph._push_state(pull.name, memory.tensor(index))
        for each, values in self._effects.items():
            _keep_alive(each, values)

    def _input(self, memory: Memory, name: str, index: int) -> None:
        spec = self.method.values[index]
        if not isinstance(spec, TensorSpec):
            self.fixed[name] = Fixed(f"export has fixed it at {spec!r}.", spec)
            return
        dims = [None if spec.is_dynamic and size > 1 else size for size in spec.sizes]
        value = as_value(self.graph.pull(name, spec.dtype, dims))
        if spec.dtype is None:
            value = memory.add("input", value, why=why_foreign(spec))
        memory.write(index, value)
        self.bounds[name], self.names[index] = spec, name

    def _run(self, memory: Memory, step: int, end: int, depth: int) -> None:
        start = step
        while step < end:
            self._steps_left -= 1
            if self._steps_left < 0:
                raise UnsupportedError(
                    f"instruction {step} is in a loop, and opkit unrolls loops to at most "
                    f"{_MOST_UNROLLED:,} instructions.\nUse operators on the whole tensor."
                )
            instruction = self.method.instructions[step]
            if isinstance(instruction, JumpIfFalse):
                step = self._jump(memory, step, instruction, range(start, end + 1), depth)
                continue
            try:
                if isinstance(instruction, KernelCall):
                    self._kernel_call(memory, step, instruction)
                elif isinstance(instruction, DelegateCall):
                    self._delegate_call(memory, step, instruction)
                elif isinstance(instruction, Move):
                    memory.write(instruction.target, memory.read(instruction.source))
                    memory.escaping[instruction.target] = None
            except Damaged as damage:
                raise Damaged(f"in instruction {step}, {damage}") from None
            except OpkitError as error:
                raise error.within(f"instruction {step}") from None
            step += 1

    # Control flow.

    def _jump(self, memory: Memory, step: int, jump: JumpIfFalse, block: range, depth: int) -> int:
        """Returns the step that comes next."""
        test = memory.read(jump.test)
        if jump.destination not in block or not isinstance(test, bool | Value):
            raise Damaged(f"instruction {step} is no jump that ExecuTorch writes")
        if isinstance(test, bool):
            if test and jump.destination <= step:
                self._end_loop(memory, jump.destination)
            return step + 1 if test else jump.destination
        if jump.destination <= step:
            raise UnsupportedError(
                f"instruction {step} ends a loop over a dynamic tensor, from map or scan, and "
                "opkit unrolls only loops of a fixed length.\nExport that tensor as a static one."
            )
        # The first branch ends in a jump over the second, on a test that is always false.
        middle, over = jump.destination, self.method.instructions[jump.destination - 1]
        is_cond = isinstance(over, JumpIfFalse) and self.method.values[over.test] is False
        end = over.destination if isinstance(over, JumpIfFalse) else 0
        if not is_cond or not step + 1 < middle <= end < block.stop:
            raise Damaged(f"the branch at instruction {step} has no end")
        if depth == _MOST_NESTED:
            raise UnsupportedError(f"instruction {step}: branches nest over {depth} deep.")
        first, second = (Memory(self.method, Graph(), memory) for _ in range(2))
        self._run(first, step + 1, middle - 1, depth + 1)
        self._run(second, middle, end, depth + 1)
        _add_cond(memory, f"cond_{step}", test, first, second)
        return end

    def _collect_row(self, memory: Memory, step: int, args: Sequence[int]) -> None:
        """`et_copy_index` stores one round's result. The rows are stacked when the loop ends."""
        target, source, number = args
        rows = self._rows.setdefault(target, (step, []))[1]
        if memory.read(number) != len(rows):
            raise Damaged("a loop stores its results out of order")
        rows.append(memory.tensor(source))

    def _end_loop(self, memory: Memory, start: int) -> None:
        for target, (step, rows) in list(self._rows.items()):
            if step >= start:
                del self._rows[target]
                stack = Call(ops.aten.stack.default, [rows], {})
                self._stacked[self._add(memory, step, stack, [target])[0]] = len(rows)

    # Calls.

    def _kernel_call(self, memory: Memory, step: int, call: KernelCall) -> None:
        name, (*args, result) = call
        if name == f"{_PRIM}et_copy_index.tensor" and len(call.args) == 3:
            self._collect_row(memory, step, call.args)
        elif name == f"{_PRIM}et_view.default" and len(args) == 2:
            sizes, view = memory.read(args[1]), memory.spec(result)
            if not isinstance(sizes, list) or len(sizes) != len(view.sizes):
                raise Damaged(f"a view of {view} has the sizes {sizes}")
            viewed = memory.reinterpret(memory.tensor(args[0]), memory.spec(args[0]), view, sizes)
            memory.bind(result, viewed)
        elif (op := _number_op(name, len(args))) is not None:
            memory.write(result, self._number(memory, op, args))
        elif args and is_in_place(name):
            self._in_place_call(memory, step, name, args, result)
        else:
            self._operator_call(memory, step, name, args, result)

    def _number(self, memory: Memory, op: str, args: Sequence[int]) -> Operand:
        operands = [memory.read(index) for index in args]
        is_of_tensor = op in ("sym_size", "sym_numel", "sym_item")
        spec = memory.spec(args[0]) if is_of_tensor else None
        for operand in operands[is_of_tensor:]:
            if not isinstance(operand, int | float) and getattr(operand, "domain", "") != NUMBER:
                raise Damaged(f"{op} is given something that is no number")
        match operands:
            case [Value() as rows, 0] if spec is not None and rows in self._stacked:
                return self._stacked[rows]
            case [_, axis] if spec is not None:
                if not isinstance(axis, int) or not -len(spec.sizes) <= axis < len(spec.sizes):
                    raise Damaged(f"it asks for axis {axis} of {spec}")
                if not spec.is_dynamic:
                    return spec.sizes[axis]
            case [int(a), int(b)] if op in _COUNTING:
                counted: int = _COUNTING[op](a, b)
                return counted
        return memory.add(op, *operands)

    def _operator_call(
        self, memory: Memory, step: int, name: str, args: list[int], result: int
    ) -> None:
        outs = self.method.flattened(result)
        if not (specs := [memory.spec(index) for index in outs]):
            raise Damaged(f"{name} has no result")
        args = self._without_outs(args, outs)
        operands = [memory.read(index) for index in args]
        if foreign := [spec for spec in specs if spec.dtype is None]:
            self._unknown(memory, step, name, operands, outs, why_foreign(foreign[0]))
        elif (call := functional_call(name, operands, specs)) is not None:
            if Tag.reads_storage in getattr(call.op, "tags", ()):  # every tensor is dense there
                clone = ops.aten.clone.default
                call.args[0] = memory.add(clone, call.args[0], memory_format="contiguous")
            values = self._add(memory, step, call, outs)
            if any(spec.is_dynamic for spec in self.method.tensors(*args).values()):
                _check_static(memory.graph, values, specs)
        elif len(outs) == 1 and (value := add_quantized(memory, name, operands, specs[0])):
            self._store(memory, step, outs, [value])
        else:
            self._unknown(memory, step, name, operands, outs, why_missing(name))

    def _without_outs(self, args: list[int], outs: list[int]) -> list[int]:
        """The outs come last, one by one or as a list."""
        for count in (len(outs), 1):
            if self.method.flattened(*args[-count:]) == outs:
                return args[:-count]
        return args

    def _in_place_call(
        self, memory: Memory, step: int, name: str, args: list[int], result: int
    ) -> None:
        target, owner = memory.spec(args[0]), self._same.get(args[0], args[0])
        source = self.method.values[args[1]] if name == "aten::copy_" and args[1:] else None
        is_whole_copy = not target.is_dynamic and str(source) == str(target)
        # Buffers come before the inputs. What else is first written by a copy is a loop's carry.
        if is_whole_copy and not memory.is_written(owner) and owner > self._first_input:
            self._store(memory, step, [owner], [memory.tensor(args[1])])
        operands = [memory.read(index) for index in args]
        if is_whole_copy:
            value = memory.tensor(args[1])
        elif call := functional_call(name, operands, [target]):
            (value,) = self._new_node(memory, step, *call, 1)
            self.planned[value] = target
        else:
            (value,) = self._new_node(memory, step, name, operands, {"why": why_missing(name)}, 1)
        memory.update(owner, value)
        self._same[result] = owner
        for index in {args[0], result} - {owner}:
            memory.bind(index, value)

    def _delegate_call(self, memory: Memory, step: int, call: DelegateCall) -> None:
        """The file does not say where its outputs begin. They are new, and numbered in a row."""
        inputs, outs = list(call.args[:-1]), [call.args[-1]]
        while inputs and inputs[-1] == outs[-1] - 1 and _is_blank(memory, inputs[-1]):
            outs.append(inputs.pop())
        why = (
            f"instruction {step} hands a part of the model to the delegate {call.backend}, in a "
            "format that only that backend reads. Export the model without a partitioner."
        )
        operands = [memory.read(index) for index in inputs]
        self._unknown(memory, step, "delegate", operands, outs[::-1], why)

    def _unknown(
        self, memory: Memory, step: int, op: str, operands: list[Operand], outs: list[int], why: str
    ) -> None:
        """A node that cannot run."""
        op = op if "::" in op or op == "delegate" else f"unknown::{op}"  # never a built-in name
        values = self._new_node(memory, step, op, operands, {"why": why}, len(outs))
        self._store(memory, step, outs, values)
        self._effects.setdefault(memory.graph, []).append(values[0])

    def _add(self, memory: Memory, step: int, call: Call, outs: list[int]) -> Sequence[Value]:
        values = self._new_node(memory, step, *call, len(outs))
        self._store(memory, step, outs, values)
        return values

    def _new_node(
        self,
        memory: Memory,
        step: int,
        op: Operator | str,
        args: Sequence[object],
        kwargs: dict[str, object],
        count: int,
    ) -> Sequence[Value]:
        """It is named after the operator and the instruction, as in `relu_2`."""
        stem = short_name(kwargs["op"] if op == OUT_CALL else op)
        name = f"{stem.lstrip('_')}_{step}"
        outputs = [memory.graph._unused(each) for each in numbered_names(name, count)]
        own = outputs[0] if count == 1 else name
        return memory.graph.add(
            ATEN, op, args, attributes=kwargs, outputs=outputs, name=own
        ).outputs

    def _store(self, memory: Memory, step: int, outs: list[int], values: Sequence[Value]) -> None:
        self.made[step] = outs
        for index, value in zip(outs, values, strict=True):
            self.planned[value] = memory.spec(index)
            self.names.setdefault(index, value.name)
            memory.write(index, value)


def _number_op(name: str, count: int) -> str | None:
    """The node for an operator on numbers, if `name` is one and takes `count` arguments."""
    stem = name.partition(".")[0]
    if not stem.startswith(_PRIM):
        known = {
            ("aten::sym_size", 2): "sym_size",
            ("aten::sym_numel", 1): "sym_numel",
            ("aten::_local_scalar_dense", 1): "sym_item",
        }
        return known.get((stem, count))
    stem = stem.removeprefix(_PRIM)
    wanted = 1 if stem in _UNARY else 2 if stem in _BINARY else 3 if stem == "sym_ite" else None
    return f"sym_{stem.removeprefix('sym_')}" if count == wanted else None


def _is_blank(memory: Memory, index: int) -> bool:
    spec = memory.method.values[index]
    return isinstance(spec, TensorSpec) and not spec.is_constant and not memory.is_written(index)


def _as_value(memory: Memory, operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, int | float):
        wide = "float64" if isinstance(operand, float) else None
        return as_value(memory.graph.constant(tensor(operand, wide)))
    return memory.add("constant", why=f"it is {operand!r}, but a graph's values are tensors.")


def _check_static(graph: Graph, values: Sequence[Value], specs: Sequence[TensorSpec]) -> None:
    """A kernel cannot resize a static tensor, which limits the lengths of its dynamic inputs."""
    for value, spec in zip(values, specs, strict=True):
        if not spec.is_dynamic and spec.sizes and spec.nbytes:
            message = f"the program has planned {value.name!r} as {spec}."
            add_check(graph, ASSERT_SHAPE, [value], message, shape=spec.sizes)


def _keep_alive(graph: Graph, values: Sequence[Value]) -> None:
    """A run must not pass over an unknown operator, such as one that only updates a cache."""
    live = set(running_order(graph))
    for value in (value for value in values if value.node not in live):
        add_check(graph, ASSERT, [value], f"{value.name!r} must run: it may write.")


def _add_cond(memory: Memory, name: str, test: Value, first: Memory, second: Memory) -> None:
    """Both branches take every value that either reads, and give every value that either leaves."""
    results = list(first.escaping | second.escaping)
    if not results:
        raise Damaged(f"the branches of {name} have no result")
    for branch in (first, second):
        for index in results:
            value = _as_value(branch, branch.read(index))
            branch.graph.push(value.name, value)
    operands = list(first.captured | second.captured)
    for branch in (first, second):
        for value in (value for value in operands if value not in branch.captured):
            branch.capture(value)
        branch.graph.pulls = [branch.captured[value].node for value in operands]
    branches = {"then_branch": first.graph, "else_branch": second.graph}
    outputs = [memory.graph._unused(each) for each in numbered_names(name, len(results))]
    node = memory.graph.add(ATEN, COND, [test, *operands], attributes=branches, outputs=outputs)
    for index, value in zip(results, node.outputs, strict=True):
        is_tensor = isinstance(memory.method.values[index], TensorSpec)
        memory.write(index, value if is_tensor else memory.add("sym_item", value))
