"""Importing an oracle, which may not be installed."""

import importlib
import importlib.util
import os

import pytest


def oracle(name, remedy="install the 'oracle' extra"):
    if any(importlib.util.find_spec(each) is None for each in (name.partition(".")[0], name)):
        report = pytest.fail if os.environ.get("OPKIT_REQUIRE_ORACLES") else pytest.skip
        report(f"needs {name}: {remedy}")
    return importlib.import_module(name)
