"""Starting the worker, talking to it, and making sure that it ends."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from typing import IO, Any

from opkit.backends.cuda.simulator import host
from opkit.core.errors import DeviceError, ErrorCode


class WorkerDied(Exception):
    """It was killed, by the signal that this names."""


class WorkerProcess:
    """It ends when `stop` is called, when this object goes, or when Python exits."""

    def __init__(self, runtime: str, heap: IO[bytes]) -> None:
        name, options = host.worker_options(heap)
        script = str(Path(__file__).with_name("worker.py"))
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._child: Any = subprocess.Popen(
            [sys.executable, "-I", "-S", script, runtime, name], **pipes, **options
        )
        self.loaded: set[str] = set()
        self.stop = weakref.finalize(self, _stop, self._child, os.getpid())

    @property
    def is_alive(self) -> bool:
        return self.stop.alive and self._child.poll() is None

    def ask(self, job: dict[str, Any]) -> dict[str, Any]:
        """Whatever ends the wait, an interrupt included, also ends the worker."""
        try:
            pickle.dump(job, self._child.stdin)
            self._child.stdin.flush()
            answer: dict[str, Any] = pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            log, status = self._child.stderr.read().decode(errors="replace"), self._child.wait()
            self.stop()
            if status == 1:  # Python's own exit, so no kernel's doing
                cause = log.strip().rpartition("\n")[2]
                raise DeviceError(f"the simulator failed: {cause}", ErrorCode.Internal) from None
            raise WorkerDied(_describe(status)) from None
        except BaseException:
            self.stop()
            raise
        return answer


def _describe(status: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(-status).name
    return f"status {status:#x}"


def _stop(child: Any, owner: int) -> None:
    if os.getpid() != owner:  # a forked child inherits this object, but not the worker
        child.returncode = 0
        for pipe in (child.stdin, child.stdout, child.stderr):
            pipe.raw.close()  # one of the parent's threads may have held the buffer's lock
        return
    child.kill()
    child.wait()
    for pipe in (child.stdin, child.stdout, child.stderr):
        with contextlib.suppress(OSError):
            pipe.close()
