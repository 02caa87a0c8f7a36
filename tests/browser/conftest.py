"""`opkit lab` on loopback, and a Chromium to look at it with."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from jupyter_servers import OFFLINE, PATIENCE, free_port, own_folders, wait_until_listening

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
    env = own_folders(home)
    # No environment is activated. Under this seed, a slider's message has `value` before `max`.
    env |= {"PATH": os.defpath, "SHELL": "/bin/sh", "PYTHONHASHSEED": "0", "OPKIT_PROGRESS": "1"}
    notices = home / "settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    notices.parent.mkdir(parents=True)
    notices.write_text('{"fetchNews": "false"}', "utf-8")  # or a question pops up over the notebook
    # If the port is taken meanwhile, Jupyter tries the next.
    options = ["--no-browser", f"--port={free_port()}", "--LabApp.expose_app_in_browser=True"]
    options += OFFLINE
    command = [sys.executable, "-m", "opkit", "lab", str(home / "course"), "--", *options]
    log = home / "log.txt"
    with log.open("wb") as output:
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output)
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
