"""Symbolic links, which Windows lets only an administrator or a developer make."""

import contextlib

import pytest


def make_link(link, target):
    """Skips the test where there can be no link."""
    with contextlib.suppress(OSError):
        link.symlink_to(target)
    if not link.is_symlink():
        pytest.skip("this user cannot make symbolic links")
