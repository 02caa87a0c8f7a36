"""The fallbacks that a dispatcher starts with. Autograd's and Python's are in transforms."""

from typing import NoReturn

from opkit.core.keys import KeySet
from opkit.dispatch.binding import Stack
from opkit.dispatch.library import BuiltinLibrary
from opkit.dispatch.operator import Operator, refusal
from opkit.dispatch.table import fallthrough


def missing_meta_kernel(op: Operator, keys: KeySet, stack: Stack) -> NoReturn:
    raise refusal(op, op.table()["Meta"], keys)


builtin = BuiltinLibrary("_")
builtin.fallback(missing_meta_kernel, "Meta")
# Every call carries these keys, or does under autocast, but few operators have a use for them.
for _key in ("BackendSelect", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA"):
    builtin.fallback(fallthrough, _key)
