"""Progress in a notebook and in a terminal. tests/browser watches a real bar."""

import sys
from types import SimpleNamespace

import pytest

from opkit.core import progress


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.delenv("OPKIT_PROGRESS", raising=False)
    monkeypatch.setattr(progress, "PATIENCE", 0)


def notebook(monkeypatch, request):
    """Stands in for IPython. Gives the list of what is displayed."""
    sent = []
    publisher = SimpleNamespace(
        publish=lambda data, _, transient, update: sent.append((data, update))
    )
    shell = SimpleNamespace(
        kernel=SimpleNamespace(get_parent=lambda: request), display_pub=publisher
    )
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    return sent


def failing_step():
    with pytest.raises(ZeroDivisionError), progress.slow("work", 2) as advance:
        advance()
        raise ZeroDivisionError


def test_the_steps_of_a_cell_share_one_output_and_leave_it_empty(monkeypatch, capsys):
    sent = notebook(monkeypatch, {"header": {"msg_id": "a"}, "content": {"allow_stdin": True}})
    failing_step()
    failing_step()
    assert [update for _, update in sent] == [False] + [True] * 5
    assert [data for data, _ in sent if "<progress" not in str(data)] == [{"text/html": ""}, {}] * 2
    assert "<progress" in str(sent[0]) and "<progress" in str(sent[3])
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("request_", [{}, {"content": {"allow_stdin": False}}])
def test_a_notebook_that_a_program_runs_gets_nothing(request_, monkeypatch, capsys):
    sent = notebook(monkeypatch, request_)
    failing_step()
    assert sent == [] and capsys.readouterr() == ("", "")


def test_a_terminals_line_is_wiped(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    failing_step()
    _, line, blank, rest = capsys.readouterr().err.split("\r")
    assert line.startswith("opkit: work, 1 of 2") and (blank, rest) == (" " * len(line), "")
