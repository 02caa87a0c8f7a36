"""What a test needs to start `opkit lab` on loopback, apart from the user's own Jupyter."""

import contextlib
import json
import os
import socket
import time

import pytest

PATIENCE = 240  # seconds: only a failing test waits this long
# Without these three, JupyterLab would call outside hosts.
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


def own_folders(home):
    """An environment in which Jupyter keeps all of its settings and files under `home`."""
    env = {name: text for name, text in os.environ.items() if not name.startswith("JUPYTER")}
    folders = ("CONFIG", "DATA", "RUNTIME")
    env |= {f"JUPYTER_{name}_DIR": str(home / name.lower()) for name in folders}
    env |= {"IPYTHONDIR": str(home / "ipython"), "JUPYTERLAB_WORKSPACES_DIR": str(home / "spaces")}
    return env | {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings")}


def free_port():
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        return spare.getsockname()[1]


def wait_until_listening(server, runtime, log):
    """Jupyter writes its address and token to a file, and opens the port a little later."""
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        for file in runtime.glob("jpserver-*.json"):
            with contextlib.suppress(ValueError, ConnectionRefusedError):
                info = json.loads(file.read_text(encoding="utf-8"))
                socket.create_connection((info["hostname"], info["port"])).close()
                return info
        time.sleep(0.05)
    pytest.fail(f"opkit lab did not start:\n{log.read_text('utf-8', errors='replace')}")
