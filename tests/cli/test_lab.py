"""`opkit lab`, and a real JupyterLab on loopback. tests/browser looks at its pages."""

import http.client
import json
import os
import socket
import subprocess
import sys

import psutil
import pytest
from jupyter_servers import OFFLINE, free_port, own_folders, wait_until_listening

from opkit.cli import lab, main
from opkit.course import notebooks

pytestmark = pytest.mark.slow

# Runs a command, and presses Ctrl-C for all of its processes when its own input ends.
TERMINAL = """
import ctypes, os, signal, subprocess, sys
signal.signal(signal.SIGINT, lambda number, frame: None)
if os.name == "nt":
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # a parent may have turned it off
command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
sys.stdin.read()
os.kill(0, signal.CTRL_C_EVENT if os.name == "nt" else signal.SIGINT)
sys.exit(command.wait())
"""
APART = (
    {"creationflags": subprocess.CREATE_NO_WINDOW}
    if os.name == "nt"
    else {"start_new_session": True}
)


def command(home, *words):
    return [sys.executable, "-m", "opkit", "lab", str(home / "my 课程"), *words]


def test_lab_copies_the_course_and_never_overwrites(tmp_path):
    folder = tmp_path / "my course"
    assert main(["lab", str(folder), "--copy-only"]) == 0
    names = {file.name for file in notebooks.folder().glob("*.ipynb")}
    assert "00_tour.ipynb" in names
    (folder / "00_tour.ipynb").write_text("my work", "utf-8")
    (folder / max(names)).unlink()
    assert main(["lab", str(folder), "--copy-only"]) == 0
    assert {file.name for file in folder.iterdir()} == names
    assert (folder / "00_tour.ipynb").read_text("utf-8") == "my work"
    assert main(["lab", str(folder / "00_tour.ipynb"), "--copy-only"]) == 1


def test_jupyter_gets_the_tour_and_the_options_given(tmp_path):
    words = ["--port", "8123", "--ip", "127.0.0.1", "--no-browser", "--", "--show-config-json"]
    words += ["--allow-root", "--ServerApp.port_retries=3"]
    env = own_folders(tmp_path)
    printed = subprocess.check_output(command(tmp_path, *words), env=env).decode(errors="replace")
    assert '"default_url": "/lab/tree/00_tour.ipynb"' in printed
    for setting in ('"open_browser": false', '"port": 8123', '"ip": "127.0.0.1"', 'retries": 3'):
        assert setting in printed
    assert "token" not in printed and "container" not in printed


@pytest.mark.parametrize(
    "words", ["--port x", "--port 65536", "--port -1", "--port 1 -- --port=2", "--ip a -- --ip b"]
)
def test_bad_usage_exits_with_2_and_copies_nothing(tmp_path, words):
    with pytest.raises(SystemExit) as stopped:
        main(["lab", str(tmp_path), *words.split()])
    assert stopped.value.code == 2 and not list(tmp_path.iterdir())


def test_in_a_container_it_says_how_to_reach_it(tmp_path, monkeypatch, capsys):
    started = []
    monkeypatch.setattr(lab, "_CONTAINER_MARKS", [tmp_path])
    monkeypatch.setattr(lab, "_open_lab", lambda folder, words: started.extend(words))
    main(["lab", str(tmp_path), "--port", "8123"])
    assert "-p 127.0.0.1:8123:8123" in capsys.readouterr().out
    assert started and not [word for word in started if word.startswith("--ip")]


def test_a_port_that_is_taken_is_not_swapped_for_another(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        words = ["--no-browser", "--ip=127.0.0.1", f"--port={other.getsockname()[1]}", "--"]
        run = command(tmp_path, *words, *OFFLINE)
        done = subprocess.run(run, env=own_folders(tmp_path), capture_output=True, timeout=240)
    assert done.returncode == 1 and b"is not available" in done.stderr


def test_it_needs_its_token_and_ctrl_c_stops_it_with_its_kernels(tmp_path):
    port, log, runtime = free_port(), tmp_path / "log.txt", tmp_path / "runtime"

    def ask(method, path, token):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=240)
        try:
            headers = {"Authorization": f"token {token}"} if token else {}
            connection.request(method, path, headers=headers)
            answer = connection.getresponse()
            return answer.status, answer.read()
        finally:
            connection.close()

    run = command(tmp_path, "--no-browser", f"--port={port}", "--", *OFFLINE)
    with log.open("wb") as output:
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        terminal = subprocess.Popen(
            [sys.executable, "-c", TERMINAL, *run], env=own_folders(tmp_path), **streams, **APART
        )
    try:
        info = wait_until_listening(terminal, runtime, log)
        assert info["hostname"] in ("localhost", "127.0.0.1") and len(info["token"]) >= 32
        for token in (None, "wrong"):
            assert ask("GET", "/api/contents", token)[0] == 403
            assert ask("POST", "/api/kernels", token)[0] == 403
        status, listing = ask("GET", "/api/contents", info["token"])
        assert status == 200 and lab.TOUR in [f["name"] for f in json.loads(listing)["content"]]
        assert ask("POST", "/api/kernels", info["token"])[0] == 201
        processes = psutil.Process(terminal.pid).children(recursive=True)
    finally:
        terminal.stdin.close()
        status = terminal.wait(240)
    assert status == 0 and b"Shutting down 1 kernel" in log.read_bytes()
    assert psutil.wait_procs(processes, 60)[1] == []
    assert not [*runtime.glob("jpserver-*"), *runtime.glob("kernel-*")]
