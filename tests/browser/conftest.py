"""`opkit lab` on loopback, and a Chromium to look at it with."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

PATIENCE = 240  # seconds: only a failing test waits this long
# Keep the browser from calling anything but the page.
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]


def missing(what):
    (pytest.fail if os.environ.get("OPKIT_REQUIRE_ORACLES") else pytest.skip)(what)


@pytest.fixture(scope="module")
def page():
    try:
        from playwright import sync_api
    except ImportError:
        missing("needs playwright: install the 'browser' extra")
    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if (program := next(filter(None, programs), None)) is None:
        missing("needs Chromium or Chrome on PATH")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=QUIET, timeout=PATIENCE * 1000
        )
        opened = browser.new_page(viewport={"width": 1280, "height": 1000})
        opened.set_default_timeout(PATIENCE * 1000)
        yield opened
        browser.close()


@pytest.fixture(scope="module")
def lab(page, tmp_path_factory):
    """The command as a learner runs it, but with none of their own settings."""
    home = tmp_path_factory.mktemp("lab")
    folders = ("CONFIG", "DATA", "RUNTIME")
    env = {f"JUPYTER_{name}_DIR": str(home / name.lower()) for name in folders}
    env |= {"IPYTHONDIR": str(home / "ipython"), "JUPYTERLAB_WORKSPACES_DIR": str(home / "spaces")}
    env |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings")}
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("JUPYTER")}
    # No environment is activated. Under this seed, a slider's message has `value` before `max`.
    env |= {"PATH": os.defpath, "SHELL": "/bin/sh", "PYTHONHASHSEED": "0", "OPKIT_PROGRESS": "1"}
    notices = home / "settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    notices.parent.mkdir(parents=True)
    notices.write_text('{"fetchNews": "false"}')  # or a question pops up over the notebook
    with socket.socket() as spare:  # if it is taken meanwhile, Jupyter tries the next
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    options = [
        *("--no-browser", "--allow-root", f"--port={port}"),
        "--LabApp.expose_app_in_browser=True",
        # These three would call outside hosts.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = [sys.executable, "-m", "opkit", "lab", str(home / "course"), "--", *options]
    log = home / "log.txt"
    with log.open("wb") as output:
        server = subprocess.Popen(command, env=inherited | env, stdout=output, stderr=output)
    try:
        info = wait_until_listening(server, home / "runtime", log)
        yield SimpleNamespace(url=info["url"], token=info["token"], folder=home / "course")
    finally:
        page.goto("about:blank")
        server.terminate()  # it stops its kernels first
        try:
            server.wait(60)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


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
    pytest.fail(f"opkit lab did not start:\n{log.read_text(errors='replace')}")
