"""Checks that a call reads, writes and aliases memory only as its schema declares."""

import numpy as np

from opkit.core.dtypes import Array
from opkit.dispatch.schema import Type
from opkit.testing.checker import execute
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.execute import Operand, Outcome, Result
from opkit.testing.checker.harness import Finding, Harness
from opkit.testing.checker.reproduce import numbers

ALIAS = "undeclared alias"
UNWRITTEN = "result not written"
PAST_OUT = "write past out"
TAIL = "tail skipped"
TAIL_ADVICE = "A loop over whole vectors needs a second loop for the elements that are left over."


def check_memory(harness: Harness, case: Case) -> None:
    """Inputs are unchanged, nothing is written outside `out`, and results are new."""
    outcome = harness.run(case)
    if isinstance(outcome.error, execute.JudgedError) and outcome.error.is_alias:
        raise harness.raised(ALIAS, "Return a .clone().", outcome)
    overrun = outcome.observer.overrun
    if overrun and harness.info.is_pytorch:
        # Spare elements show the same write, in a reproduction that needs no allocator.
        layout = "offset" if "in front" in overrun else "padded"
        names = [*dict(case.arrays()), *harness.info.outs]
        roomy = harness.run(case.laid_out({**dict.fromkeys(names, layout), **case.layouts}))
        for operand in roomy.operands:
            _check_spare(harness, roomy, operand)
    elif outcome.error and harness.info.written and not case.layouts:
        # A kernel that runs past the end may have stopped only because the storage did.
        names = [*case.args, *harness.info.outs]
        outcome = harness.run(case.laid_out(dict.fromkeys(names, "padded")))
    for operand in outcome.operands:
        if operand.path[0] in harness.info.written:
            _check_spare(harness, outcome, operand)
        else:
            _check_unchanged(harness, outcome, operand)
    if overrun := outcome.observer.overrun:
        script = harness.script(outcome)
        raise Finding(PAST_OUT, f"During the call, {overrun}", script, script.overrun)
    for result in outcome.results:
        if not result.path[0]:
            _check_aliases(harness, outcome, result)


def _changed(operand: Operand) -> Array:
    """Which elements of its storage hold other bits now."""
    memory = operand.before.memory
    now = np.resize(operand.tensor.storage.numpy(), memory.nbytes)
    return np.asarray((now != memory.view(np.uint8)).reshape(-1, memory.itemsize).any(axis=1))


def _check_unchanged(harness: Harness, outcome: Outcome, operand: Operand) -> None:
    tensor, before = operand.tensor, operand.before
    same_view = tensor.descriptor is before.descriptor and tensor.offset == before.offset
    if same_view and tensor.storage.numpy().tobytes() == before.memory.tobytes():
        return
    script = harness.script(outcome)
    name = script.at(operand.path)
    state = script.state(name)
    how = "in mutates_args, or " * harness.info.is_pytorch
    change = f"its shape and strides are now {tensor.shape} and {tensor.strides}"
    if (changed := _changed(operand)).any():
        slot, now = int(changed.argmax()), tensor.storage.numpy(tensor.dtype)
        change = f"element {slot} of its storage went from {before.memory[slot]!s} to {now[slot]!s}"
    raise Finding(
        "input mutated",
        f"The call changed its input {name}: {change}.\n"
        f"Work on a copy, or declare the write {how}in the schema as Tensor(a!).",
        script,
        lambda: [*script.setup(), f"before = {state}", script.call(), f"assert before == {state}"],
    )


def _check_spare(harness: Harness, outcome: Outcome, operand: Operand) -> None:
    before = operand.before
    if before.descriptor.numel == len(before.memory):
        return
    if (hit := _changed(operand) & before.spare()).any():
        script, slot = harness.script(outcome), int(hit.argmax())
        name = script.at(operand.path)
        held = numbers(before.memory[slot, ...])
        raise Finding(
            PAST_OUT,
            f"The call wrote outside {name}, to element {slot} of a storage of which {name} owns "
            f"{before.descriptor.numel}.\nCheck the bounds of the loop, and of its last vector.",
            script,
            lambda: script.stray_write(name, slot, held),
        )


def _check_aliases(harness: Harness, outcome: Outcome, result: Result) -> None:
    returns = harness.info.schema.returns
    declared = _sets(returns[result.path[1] if len(returns) > 1 else 0].type) if returns else set()
    for operand in outcome.operands:
        marks, storage = _sets(harness.info.types[operand.path[0]]), operand.tensor.storage
        if declared & marks or (marks and (not returns or "*" in declared)):
            continue
        if result.tensor is None or not result.values.size:
            continue
        if result.tensor.storage.may_overlap(storage):
            harness.fail(_aliased(harness, outcome, result, operand))


def _aliased(harness: Harness, outcome: Outcome, result: Result, operand: Operand) -> Finding:
    script = harness.script(outcome)
    found, name = script.at(result.path), script.at(operand.path)
    return Finding(
        ALIAS,
        f"{found} aliases the input {name}: a write to either would change the other.\n"
        "Return a .clone(), or mark both as Tensor(a) in the schema.",
        script,
        lambda: [*script.run(), f"assert not {script.overlaps(found, name)}"],
    )


def check_results_last(harness: Harness, case: Case) -> None:
    """A later call leaves this call's results alone, which it does not if they are a workspace."""
    outcome, other = harness.run(case), case.on_floats(np.multiply, 0.5)
    if outcome.error or harness.coverage.is_built_in or not harness.accepts(other):
        return
    read = harness.hold_results(case)
    before = read()
    later = harness.script(harness.rerun(other))
    for path in (path for path, bits in read().items() if bits != before[path]):
        script = harness.script(outcome)
        name = script.at(path)
        lines = [*script.run(), f"before = {script.state(name)}", *later.setup(), later.call()]
        raise Finding(
            "result overwritten",
            f"{name} changes when the operator is called again.\nReturn new memory from each call.",
            script,
            [*lines, f"assert before == {script.state(name)}"].copy,
        )


def _sets(type_: Type) -> set[str]:
    own = set(type_.alias.sets) if type_.alias else set()
    return own.union(*map(_sets, type_.items))


def check_written(harness: Harness, case: Case) -> None:
    """A result that changes with what its memory held before has not been written."""
    outcome = harness.run(case)
    if outcome.error or harness.returns_new_memory:
        return
    for result, other in zip(outcome.results, harness.rerun(case, 0).arrays, strict=False):
        if result.values.shape != other.shape or result.values.tobytes() == other.tobytes():
            continue
        stale = np.asarray((result.values != other) & (other == other))
        if _accumulates(harness, result, stale):
            continue
        is_random = harness.is_random or outcome.observer.is_random
        if is_random:  # its values change anyway, but not from one fill to just the other
            stale &= (other == 0) & np.isin(result.values, _fills(other)) & (other.itemsize > 2)
        if stale.any() and (is_random or not harness.varies(case, exactly=True)):
            raise _unwritten(harness, outcome, result, stale)


def _accumulates(harness: Harness, result: Result, stale: Array) -> bool:
    """Whether it adds to `out`. In PyTorch, only a keyword-only `out` promises not to be read."""
    info, name = harness.info, result.path[0]
    is_positional = any(a.name == name and not a.kwarg_only for a in info.schema.arguments)
    is_updated = not np.isin(result.values[stale], _fills(result.values)).all()
    is_updated |= result.values.dtype == bool  # True plus anything is True
    return info.is_pytorch and name in info.outs and is_positional and is_updated


def _fills(like: Array) -> Array:
    """What an element of a new tensor, and of a floating `out`, holds before a call."""
    new = np.full(like.itemsize, execute.FILL, np.uint8).view(like.dtype)[0]
    return np.array([new, execute.FILL] if is_float(like) else [new])


def _unwritten(harness: Harness, outcome: Outcome, result: Result, stale: Array) -> Finding:
    script = harness.script(outcome)
    name, first = script.at(result.path), np.argwhere(stale)[0].tolist()
    is_tail = not stale.flat[0] and stale.flat[-1]
    outs = [script.at(o.path) for o in outcome.operands if o.path[0] in harness.info.outs]
    return Finding(
        TAIL if is_tail else UNWRITTEN,
        f"{name} keeps what its memory held before in {stale.sum()} of {stale.size} elements, "
        f"from {first}.\n{TAIL_ADVICE if is_tail else 'New memory is not zeroed.'}",
        script,
        lambda: script.with_two_fills(outs, result),
    )
