"""A fork while another thread is at work. Each case runs in a Python of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opkit

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]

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
    (tmp_path / "application.py").write_text("def serve(): pass\nserve()", encoding="utf-8")
    run(f"""
sys.path.append({str(tmp_path)!r})
assert not fork_during(lambda: __import__("application"), "serve", in_child=lambda: None)
assert fork_during(lambda: __import__("opkit.cpu"), "_find_spec")
assert fork_during(lambda: ok.viz.draw(ok.tensor([1])), "opkit.viz.canvas:<module>")
assert fork_during(lambda: ok.viz.draw(ok.tensor([1])).png, "matplotlib:<module>")
assert fork_during(lambda: ok.viz.draw(ok.tensor([1])).png, "Canvas._paint")
explorer = ok.viz.explore(ok.tensor([1, 2]))
fork_during(lambda: explorer.set(offset=1), "StridesScene.changed")
""")


def test_every_lock_comes_from_one_place():
    plain = re.compile(r"\bR?Lock\(\)|functools(\.| import .*)cached_property")
    files = Path(opkit.__file__).parent.rglob("*.py")
    assert [f.name for f in files if plain.search(f.read_text(encoding="utf-8"))] == ["locks.py"]


def test_a_child_repeats_what_a_thread_was_in_the_middle_of():
    run("""
x = ok.tensor([0.0, 0.0])
assert fork_during(lambda: x.exp(), "opkit.dispatch.registry:_check")  # aten is being loaded

g = ok.graph.Graph()
g.push("y", g.call(ok.ops.aten.exp, g.pull("x", "float32", (2,))))
compiled = ok.graph.compile(g)
def call():
    assert compiled({"x": x})[0].tolist() == [1, 1]
fork_during(call, "Lowering._trace")

sizes = iter(range(1000, 2000))
fork_during(
    lambda: ok.TensorDescriptor("int8", (next(sizes), 3)).is_packed, "TensorDescriptor.is_packed"
)

w = ok.tensor([1.0], requires_grad=True)
fork_during(lambda: (w * w).sum().backward(), "_accumulate")

def guarded():
    with ok.testing.guarded_memory():
        ok.empty(3)
fork_during(guarded, "_Guarded.allocate")

from opkit.kernels.generator import generator
def draw():
    with generator().bit_generator.lock:  # as NumPy holds it for a whole draw
        x.tolist()
fork_during(draw, "Tensor.tolist", in_child=lambda: ok.ops.aten.rand([2]))
""")


def test_a_fork_during_compilation_spoils_neither_process(tmp_path):
    run(f"""
ok.cpu.Kernel("void f(ok::Range) {{}}", "f").launch(1)
os.environ["OPKIT_CACHE_DIR"] = {str(tmp_path)!r}
y, kernel = ok.tensor([0]), ok.cpu.Kernel("void f(ok::Range, ok::int64* y) {{ *y = 7; }}", "f")
def launch():
    kernel.launch(1, y)
    assert y.item() == 7
fork_during(launch, "Popen.communicate")

other = ok.cpu.Kernel("void g(ok::Range) {{}}", "g")
assert fork_during(lambda: other.launch(1), "Popen._execute_child")
""")


def test_a_child_launches_on_sim_while_a_thread_waits_for_a_kernel():
    run("""
source = "__global__ void f(int* y, int forever) { while (forever) {} *y = 7; }"
def launch(forever=0):
    y = ok.tensor([0], "int32", device="sim")
    ok.cuda.Kernel(source, "f").launch(1, 1, y, forever, timeout=1)
    assert y.item() == 7
def stuck():
    try:
        launch(forever=1)
    except ok.cuda.KernelFault as fault:
        assert fault.kind == "timeout"
launch()
fork_during(launch, "WorkerProcess.ask")

thread = threading.Thread(target=stuck)  # this one is blocked inside a read of the worker's pipe
thread.start()
time.sleep(0.3)
if (child := os.fork()) == 0:
    signal.alarm(100)
    launch()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
""")


def test_threads_load_the_lazy_packages_at_once():
    run("""
from concurrent.futures import ThreadPoolExecutor

def slowly(frame, event, _):  # the others get as far as they can while a package has barely begun
    if event == "call" and frame.f_code.co_name == "<module>":
        delays = {"opkit.kernels.aten": 1, "opkit.graph": 0.3}
        time.sleep(delays.get(frame.f_globals["__name__"], 0))

threading.setprofile(slowly)
with ThreadPoolExecutor(3) as pool:
    uses = [lambda: ok.ops.aten.exp, lambda: ok.graph, lambda: ok.viz]
    for started in [pool.submit(use) for use in uses]:
        started.result()
""")
