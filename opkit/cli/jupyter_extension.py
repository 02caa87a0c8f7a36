"""The Jupyter server extension that `opkit lab` loads. It acts on saving, terminals and Ctrl-C."""

import os
import signal
from typing import TYPE_CHECKING, Any

from opkit.core import progress

if TYPE_CHECKING:
    from jupyter_server.serverapp import ServerApp

_WIDGET = "application/vnd.jupyter.widget-view+json"


def keep_stills(model: dict[str, Any], **_: object) -> None:
    """Drop progress bars, and the widget of each explorer. Other widgets are saved as they are.

    An explorer is saved as its still picture, since a reference to a widget outlives its kernel and
    would open as "Error displaying widget".
    """
    content = model.get("content") if model.get("type") == "notebook" else None
    for cell in content.get("cells", ()) if isinstance(content, dict) else ():
        outputs = cell.get("outputs", [])
        outputs[:] = [each for each in outputs if progress.MARK not in each.get("metadata", {})]
        for output in outputs:
            data = output.get("data", {})
            if data.get(_WIDGET, {}).get("opkit_explorer"):
                del data[_WIDGET]


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: "ServerApp") -> None:
    """Add the hook beside any of the user's own, and let Ctrl-C shut the server down in order.

    Jupyter handles Ctrl-C only in a POSIX terminal. On Windows, or in a container with no
    terminal, it would exit without stopping its kernels or deleting the files that hold its token.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda number, frame: _shut_down(server))
    server.contents_manager.register_pre_save_hook(keep_stills)  # type: ignore[no-untyped-call]


def _shut_down(server: "ServerApp") -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait
    # On Windows, Ctrl-C also kills a kernel that is starting. To restart it would hang the server.
    for kernel in server.kernel_manager.list_kernel_ids():
        server.kernel_manager.get_kernel(kernel).stop_restarter()
    server.stop(from_signal=True)


def _link_jupyter_server_extension(server: "ServerApp") -> None:
    """Keep the lab's PATH in its terminals. This runs before terminals are set up; loading may not.

    When its output goes to a file or a pipe, Jupyter opens login shells, which reset PATH.
    """
    if os.name == "posix":  # a shell that the user has configured is left as it is
        server.terminado_settings.setdefault("shell_command", [os.environ.get("SHELL") or "sh"])
