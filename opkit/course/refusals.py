"""Showing an error on purpose, without stopping Run All."""

from collections.abc import Iterator
from contextlib import contextmanager

from opkit.core.errors import OpkitError


@contextmanager
def refused(kind: type[Exception] = OpkitError) -> Iterator[None]:
    """Print the error of this kind that the block raises, or say that it raised none."""
    try:
        yield
    except kind as error:
        print(f"{type(error).__name__}: {error}")
    else:
        print("Nothing was refused.")
