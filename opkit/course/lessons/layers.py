"""What the checks of the learner's boxed kernels share."""

import opkit as ok
from opkit.course.checking import Attempt
from opkit.dispatch.operator import BoxedKernel


def as_layer(attempt: Attempt) -> BoxedKernel:
    """The answer as a kernel that complains if it reaches itself, instead of recursing for ever."""
    inside: list[bool] = []

    def guarded(op: ok.Operator, keys: ok.KeySet, stack: list[object]) -> object:
        attempt.require(not inside, "it called itself again. Redispatch to the keys below its own.")
        inside.append(True)
        result = attempt.answer(op, keys, stack)
        inside.clear()
        return result

    return guarded
