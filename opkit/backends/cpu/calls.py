"""A call of compiled code for which all is settled but the tensors."""

import struct
from collections.abc import Callable
from typing import Any

from opkit.core.locks import cached_property
from opkit.core.tensor import Tensor


class NativeCall:
    """It trusts its operands to be as they were described, and passes each as one 8-byte word."""

    def __init__(self, codes: str) -> None:
        self.pack = struct.Struct(f"={codes}").pack

    @cached_property
    def run(self) -> Callable[[bytes], object]:
        """The job, as a function of the words. The first use may wait for the compiler."""
        return self._job()

    def _job(self) -> Callable[[bytes], object]:
        raise NotImplementedError

    def prepare(self) -> None:
        """Do all that can fail, for a caller who is about to resize the output."""
        self.run  # noqa: B018

    def __call__(self, *operands: Any) -> None:
        words = []
        for each in operands:
            if isinstance(each, Tensor):
                start = each.storage.host_address
                words.append(start + each.offset * each.dtype.itemsize if each.offset else start)
            else:
                words.append(each)
        self.run(self.pack(*words))
