"""Lets a plain `pytest --nbval --nbval-current-env` pass from any folder, on a fresh machine."""

import importlib
from pathlib import Path


def pytest_configure(config):
    # pyproject.toml names the masks from the project's root, but nbval opens them from here.
    masks = config.option.nbval_sanitize_with
    if masks and not Path(masks).exists():
        config.option.nbval_sanitize_with = str(config.rootpath / masks)
    if config.option.nbval:
        # Its first use ever builds a font cache and says so, which would count as a cell's output.
        importlib.import_module("matplotlib.font_manager")
