"""Copy the course into a folder, and open JupyterLab on the tour."""

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

from opkit.cli.numbers import port
from opkit.core.errors import InvalidValueError, UnsupportedError, why_not_written

TOUR = "00_tour.ipynb"
_CONTAINER_MARKS = (Path("/.dockerenv"), Path("/run/.containerenv"))  # Docker's and Podman's
_IN_A_CONTAINER = (
    "This is a container, and the lab listens only inside it. To reach it from outside, add\n"
    "`--ip 0.0.0.0` here and `-p 127.0.0.1:{port}:{port}` to `docker run`."
)


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [DIR] [options] [-- jupyter options]"
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path("opkit-course"),
        metavar="DIR",
        help="where your copy of the course is kept (default: %(default)s)",
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument(
        "--update", action="store_true", help="renew outdated lessons, keeping answers and notes"
    )
    parser.add_argument(
        "--port", type=port, help="the port to listen on (default: 8888, or else a free one)"
    )
    parser.add_argument(
        "--ip", metavar="ADDRESS", help="the address to listen on (default: this machine alone)"
    )
    parser.add_argument(
        "--no-browser", action="store_true", help="only print the link, with its token"
    )


def run(options: argparse.Namespace) -> int:
    for name in ("port", "ip"):
        if getattr(options, name) is not None and _is_passed_on(name, options):
            options.usage_error(f"--{name} is given both before and after `--`")
    folder = options.folder.expanduser()
    try:
        print(_prepare(folder, options.update), flush=True)
    except OSError as error:
        cause = "it is a file" if folder.is_file() else why_not_written(error)
        what = "update the course in" if options.update else "copy the course into"
        raise InvalidValueError(f"cannot {what} {folder}: {cause}.") from None
    if options.copy_only:
        return 0
    has_address = options.ip or _is_passed_on("ip", options)
    if not has_address and any(mark.exists() for mark in _CONTAINER_MARKS):
        print(_IN_A_CONTAINER.format(port=options.port or 8888), flush=True)
    return _open_lab(folder.absolute(), _jupyter_options(options))


def _prepare(folder: Path, may_update: bool) -> str:
    """Copy or update the lessons, and say what was done."""
    from opkit.course import copies, records  # they load the course, which is slow

    outdated, is_unfinished = copies.outdated(folder), copies.is_unfinished(folder)
    if may_update and (outdated or is_unfinished):
        moved, answers = copies.update(folder)
        return (
            f"Updated the lessons in {folder}, and carried over {len(answers)} of your answers.\n"
            f"Your {moved} old notebooks are in {folder / records.BACKUPS}, unchanged."
        )
    if outdated:  # lessons with other numbers would lie among them, so none is copied
        return (
            f"{len(outdated)} of the lessons in {folder} are out of date. Add --update to get "
            "the new ones.\nYour answers and notes are carried over, and the old notebooks kept."
        )
    copied, kept = copies.copy_lessons(folder)
    note = f"; kept the {kept} that were there" if kept else ""
    warning = "\nAn update was interrupted. Add --update to get your answers back into the lessons."
    return f"Copied {copied} lessons into {folder}{note}.{warning if is_unfinished else ''}"


def _is_passed_on(name: str, options: argparse.Namespace) -> bool:
    """Whether the words after `--` give Jupyter this setting."""
    return any(re.match(rf"--(\w+\.)?{name}(=|$)", word) for word in options.passed_on)


def _jupyter_options(options: argparse.Namespace) -> list[str]:
    """None of these touches authentication."""
    words = ["--allow-root"]  # most containers have no other user
    if options.port is not None:
        words.append(f"--port={options.port}")
        if not _is_passed_on("port[-_]retries", options):
            words.append("--port-retries=0")  # a container or a tunnel forwards no other port
    if options.ip:
        words.append(f"--ip={options.ip}")
    if options.no_browser:
        words.append("--no-browser")
    return words + list(options.passed_on)


def _open_lab(folder: Path, jupyter_options: list[str]) -> int:
    if importlib.util.find_spec("jupyterlab") is None:
        raise UnsupportedError("JupyterLab is not installed. Run: pip install jupyterlab")
    command = [sys.executable, "-P", "-m", "jupyterlab", f"--LabApp.default_url=/lab/tree/{TOUR}"]
    command += jupyter_options
    # Kernels must find this opkit: from a bare checkout, and before any other Python's kernel.
    env = {"JUPYTER_PREFER_ENV_PATH": "1"} | os.environ
    _activate(env)
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / "notebooks").is_dir():
        _prepend(env, "PYTHONPATH", checkout)
    # This adds jupyter_extension.py to the extensions. An option would replace the user's own.
    _prepend(env, "JUPYTER_CONFIG_PATH", Path(__file__).resolve().with_name("jupyter"))
    os.chdir(folder)
    if os.name == "posix":
        os.execve(sys.executable, command, env)  # so that Ctrl-C and signals go to Jupyter alone
    # Windows has no exec, and sends Ctrl-C to both processes. This one waits for Jupyter to stop.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    return subprocess.call(command, env=env)


def _activate(env: dict[str, str]) -> None:
    """Do as `activate` does, so that `!opkit`, `!python` and `!pip` are this environment's."""
    env.setdefault("PATH", os.defpath)
    _prepend(env, "PATH", Path(sysconfig.get_path("scripts")))
    _prepend(env, "PATH", Path(sys.executable).parent)
    if sys.prefix != sys.base_prefix:
        env["VIRTUAL_ENV"] = sys.prefix
    else:  # `pip install --user` puts the command here
        env["PATH"] += os.pathsep + sysconfig.get_path(
            "scripts", sysconfig.get_preferred_scheme("user")
        )


def _prepend(env: dict[str, str], name: str, folder: Path) -> None:
    others = [each for each in env.get(name, "").split(os.pathsep) if each not in ("", str(folder))]
    env[name] = os.pathsep.join([str(folder), *others])
