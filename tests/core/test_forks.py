"""A fork while another thread is at work. Each case runs in a Python of its own."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# `fork_during(work, place)` stops a thread as it calls the function that `place` names, and forks.
# The thread goes on once the child has ended, or as soon as the fork starts to wait for it.
PRELUDE = """
import os, signal, sys, threading, time, types, warnings
import opkit as ok
from opkit.core import locks
warnings.simplefilter("ignore", DeprecationWarning)  # of any fork in a process with threads

def fork_during(work, place, in_child=None):
    reached, go_on, done = threading.Event(), threading.Event(), []
    def pause(frame, event, function):
        name = function.__qualname__ if event == "c_call" else frame.f_code.co_qualname
        if place in (name, f"{frame.f_globals.get('__name__')}:{name}"):
            sys.setprofile(None)
            reached.set()
            go_on.wait()
    def run():
        sys.setprofile(pause)
        done.append(work())
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    while not reached.wait(0.01):
        assert thread.is_alive(), f"it never came to {place}"
    locks.time = types.SimpleNamespace(
        monotonic=time.monotonic, sleep=lambda seconds: go_on.set() or time.sleep(seconds)
    )
    if (child := os.fork()) == 0:
        signal.alarm(100)
        (in_child or work)()
        sys.exit()
    waited = go_on.is_set()
    assert os.waitpid(child, 0)[1] == 0, f"the child failed after a fork in {place}"
    go_on.set()
    thread.join()
    assert done, f"the parent's thread failed after a fork in {place}"
    return waited
"""


def run(script, **env):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_locks_are_free_in_the_child_and_awaited_state_is_whole():
    run("""
def inside(): pass
lock, awaited, pair = locks.new_lock(), locks.awaited_lock(), [0, 0]

def hold():
    with lock: inside()
assert not fork_during(hold, "inside")

def count():
    with awaited:
        assert pair[0] == pair[1]
        pair[0] += 1; inside(); pair[1] += 1
assert fork_during(count, "inside")

class Slow:
    @locks.cached_property
    def value(self): inside()
assert not fork_during(lambda: Slow().value, "inside")

with lock, awaited:  # the thread that forks keeps its own
    child = os.fork()
assert child == 0 or os.waitpid(child, 0)[1] == 0
""")


def test_a_fork_waits_for_opkits_imports_and_for_no_others(tmp_path):
    (tmp_path / "application.py").write_text("def serve(): pass\nserve()")
    run(f"""
sys.path.append({str(tmp_path)!r})
assert not fork_during(lambda: __import__("application"), "serve", in_child=lambda: None)
assert fork_during(lambda: __import__("opkit.cpu"), "_find_spec")
assert fork_during(lambda: ok.viz.draw(ok.tensor([1])), "opkit.viz.canvas:<module>")
assert fork_during(lambda: ok.viz.draw(ok.tensor([1])).png, "matplotlib:<module>")
assert fork_during(lambda: ok.viz.draw(ok.tensor([1])).png, "Canvas._paint")
explorer = ok.viz.explore(ok.tensor([1, 2]))
fork_during(lambda: explorer.set(offset=1), "Strides.changed")
""")
