"""The `opkit` command. Each subcommand is a module with `describe(parser)` and `run(options)`."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Sequence

from opkit import __version__
from opkit.cli import compare, cuda, doctor, grade, lab, profile, shapes
from opkit.core.errors import OpkitError

_COMMANDS = {
    "lab": lab,
    "grade": grade,
    "shapes": shapes,
    "compare": compare,
    "profile": profile,
    "cuda": cuda,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, or 1 for a failure. Bad usage exits with 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe has a narrow code page
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        status: int = _COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except OpkitError as error:
        print(f"opkit {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if not _is_closed_pipe(error):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status


def _is_closed_pipe(error: OSError) -> bool:
    """Whether the reader, such as `head`, has had enough. Windows says EINVAL, with no file."""
    is_invalid = (error.errno, error.filename) == (errno.EINVAL, None)
    return isinstance(error, BrokenPipeError) or (os.name == "nt" and is_invalid)


def build_parser() -> argparse.ArgumentParser:
    """Flags cannot be abbreviated, or adding one could break a script."""
    parser = argparse.ArgumentParser(
        prog="opkit", description="Explore the operator stack.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"opkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(usage_error=command.error)
        module.describe(command)
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    # argparse would take the first word after `--` for DIR or a FILE.
    end = words.index("--") if words[:1] in (["lab"], ["cuda"]) and "--" in words else len(words)
    return build_parser().parse_args(words[:end], argparse.Namespace(passed_on=words[end + 1 :]))
