"""The Jupyter server extension that `opkit lab` loads so that a terminal keeps the lab's PATH.

When its output goes to a file or a pipe, Jupyter opens login shells, and /etc/profile resets PATH.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jupyter_server.serverapp import ServerApp


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _link_jupyter_server_extension(server: "ServerApp") -> None:
    if os.name == "posix":  # a shell that the user has configured is left as it is
        server.terminado_settings.setdefault("shell_command", [os.environ.get("SHELL") or "sh"])


def _load_jupyter_server_extension(server: "ServerApp") -> None:
    """Jupyter requires this function, but it calls it too late: terminals may be set up by then."""
