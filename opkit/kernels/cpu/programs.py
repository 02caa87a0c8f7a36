"""From a `.cpp` file beside a family of operators to a `Kernel`."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np

from opkit.backends.cpu.codegen import c_type
from opkit.backends.cpu.kernel import Kernel, Launch

_KERNELS = Path(__file__).parent.parent
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class _BuiltIn(Kernel):
    """A pattern passes the tensors that it fitted the kernel to, so no call checks them again."""

    _is_users = False

    def fit(self, count: SupportsIndex, *arguments: Any, cost: float = 1.0) -> Callable[..., None]:
        return Launch(self, count, arguments, cost)


def kernel(file: str, name: str, *settings: Any) -> Kernel:
    """The function `name` of a file such as "aten/softmax.cpp", with its template arguments."""
    arguments = f"<{', '.join(map(_argument, settings))}>" if settings else ""
    return _BuiltIn(_source(file), name + arguments, strided=True)


def _argument(setting: Any) -> str:
    if isinstance(setting, np.dtype):
        return c_type(setting)
    return str(setting).lower() if isinstance(setting, bool) else str(setting)


@functools.cache
def _source(file: str) -> str:
    """One text, with each file where it is first included: the cache is keyed by it."""
    seen = set()

    def contents(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (_KERNELS / name).read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda found: contents(found[1]), text)

    return contents(file)
