"""`python -m opkit.course [LESSON ...]` runs lessons afresh and saves them."""

import argparse
import io
import sys
import time

from opkit.core.errors import OpkitError
from opkit.course import notebooks


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe has a narrow code page
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="python -m opkit.course", description="Run lessons afresh, and save their outputs."
    )
    parser.add_argument("lessons", nargs="*", help="numbers or paths (default: every lesson)")
    try:
        files = [notebooks.find(name) for name in parser.parse_args(arguments).lessons]
    except OpkitError as error:
        parser.error(str(error))
    status = 0
    for file in files or notebooks.lessons():
        start = time.perf_counter()
        try:
            outcome = "saved" if notebooks.refresh(file) else "unchanged"
        except (OpkitError, OSError) as error:
            print(error, file=sys.stderr)
            status = 1
        else:
            print(f"{file.name}: {outcome} ({time.perf_counter() - start:.0f} s)")
    return status


if __name__ == "__main__":
    sys.exit(main())
