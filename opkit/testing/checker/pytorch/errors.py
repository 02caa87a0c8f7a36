"""What an error from a PyTorch operator means: a refusal, or a crash."""

import faulthandler
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable

from opkit.testing.checker.execute import ErrorKind, JudgedError, is_raised_on_purpose

_ALIAS = "may not alias any inputs"  # custom_op looks for that itself
_NO_ELEMENTS = "reduction dim to be specified for input.numel() == 0"
_NAMES_A_LAYOUT = re.compile("contig|stride|align|channels.last", re.IGNORECASE)
_BAD_VIEW = re.compile("view size is not compatible|setStorage")
_SECONDS = 5  # that a forked call may take


def judged(error: Exception, is_pytorchs: bool) -> JudgedError:
    """`is_pytorchs` says that only PyTorch's own code ran, whose every error is a refusal."""
    frame, text = [*traceback.walk_tb(error.__traceback__)][-1][0], str(error)
    module = frame.f_globals.get("__name__", "")
    package = module.partition(".")[0]
    is_checked = module == "torch" and frame.f_code.co_name.startswith(("_check", "_assert"))
    is_raised = is_raised_on_purpose(error)
    # An error that comes straight out of the dispatcher is a TORCH_CHECK in a C++ kernel.
    is_from_cpp = module == "torch._ops" and frame.f_code.co_name == "redispatch"
    is_deliberate = is_from_cpp or (is_raised and package not in ("torch", "numpy"))
    is_passed_on = isinstance(error, RuntimeError) or "reduction dim" in text
    is_passed_on |= package == "torch" and is_raised and not isinstance(error, TypeError)
    kind: ErrorKind = "ambiguous" if is_deliberate or is_passed_on else "crash"
    if is_pytorchs or is_checked:
        kind = "refusal"
    names_a_layout = bool(_NAMES_A_LAYOUT.search(text)) and not _BAD_VIEW.search(text)
    return JudgedError(
        error,
        kind,
        refuses_layout=kind == "refusal" or is_deliberate or names_a_layout,
        is_alias=_ALIAS in text,
        reduces_nothing=_NO_ELEMENTS in text,
    )


class FatalSignal(Exception):
    """A call ended the process in which it was tried."""


def try_in_a_fork(call: Callable[[], object]) -> None:
    """Raise an error if the call would kill this process, as following a null pointer does.

    Only on Linux can a process that has loaded PyTorch be forked safely.
    """
    if sys.platform != "linux":
        return
    if not (child := os.fork()):
        try:
            faulthandler.disable()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SECONDS)
            call()
        finally:
            os._exit(0)
    code = -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT):
        error = FatalSignal(f"{signal.Signals(code).name}, which ends the Python process.")
        raise JudgedError(error, "crash")
