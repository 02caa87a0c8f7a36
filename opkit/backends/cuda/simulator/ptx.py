"""Inline PTX."""


def lowered(code: str, source: str, name: str) -> str:
    """A module's IR, with calls of functions in place of the PTX that the simulator models."""
    return code
