# The README's two commands, on each system. tests/test_docs.py holds this file to the README.
name: README

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

# The lab would wait for a person, so it only copies the course here. The tests start a real one.
jobs:
  posix:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python3 -m venv .venv && .venv/bin/pip install . && .venv/bin/opkit lab --copy-only
      - run: .venv/bin/opkit doctor
      - run: python3 -m venv .venv && .venv/bin/pip install -e '.[test]' && .venv/bin/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder --nbval --nbval-current-env -m "not slow"

  windows:
    runs-on: windows-latest
    timeout-minutes: 60
    defaults:
      run:
        shell: powershell  # version 5, which comes with Windows
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: py -m venv .venv; .venv\Scripts\pip install .; .venv\Scripts\opkit lab --copy-only
      - run: .venv\Scripts\opkit doctor
      - run: py -m venv .venv; .venv\Scripts\pip install -e '.[test]'; .venv\Scripts\pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder --nbval --nbval-current-env -m "not slow"
