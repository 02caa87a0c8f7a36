"""The kernels on the Autograd keys."""

from typing import Any

from opkit.core.keys import AUTOGRAD_KEYS, KeySet
from opkit.dispatch.binding import Stack
from opkit.dispatch.fallbacks import builtin
from opkit.dispatch.operator import Operator


def autograd_fallback(op: Operator, keys: KeySet, stack: Stack) -> Any:
    return op.redispatch(keys.below("Autograd"), stack)


for _key in AUTOGRAD_KEYS:
    builtin.fallback(autograd_fallback, _key)
