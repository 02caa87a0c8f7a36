"""Whatever a kernel does, the next launch works and no process is left behind."""

import _thread
import copy
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import opkit as ok
from opkit.backends.cuda.devices import driver
from opkit.backends.cuda.simulator import compiler
from opkit.core import progress

SOURCE = """__global__ void act(int* x, int how) {
  __shared__ float s[2];
  if (how == 1) ((void (*)())(size_t)*x)();
  while (how == 2) {}
  s[0] = expf(0);
  __syncthreads();
  *x += s[0];
}"""
ACT = ok.cuda.Kernel(SOURCE, "act")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and fork")


def counted(times=1):
    x = ok.tensor([0], "int32", "sim")
    for _ in range(times):
        ACT.launch(1, 1, x, 0)
    return x.item()


def worker():
    assert counted() == 1
    return driver("sim")._worker._child


@pytest.mark.parametrize(("how", "kind"), [(1, "crash"), (2, "timeout")])
def test_a_crash_or_a_hang(how, kind):
    child, x = worker(), ok.tensor([8], "int32", "sim")
    with pytest.raises(ok.cuda.KernelFault) as caught:
        ACT.launch(1, 1, x, how, timeout=0.1)
    assert pickle.loads(pickle.dumps(caught.value)).kind == kind
    assert child.returncode is not None
    assert (x.item(), counted()) == (8, 1)


def test_an_interrupt():
    child, x = worker(), ok.tensor([0], "int32", "sim")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, _thread.interrupt_main).start()  # as Jupyter's Stop on Windows
            ACT.launch(1, 1, x, 2, timeout=60)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert child.returncode is not None and counted() == 1


def test_a_worker_that_was_killed_is_replaced():
    child = worker()
    child.kill()
    child.wait()
    assert counted() == 1


def script(body):
    start = f"import os, opkit as ok\nk = ok.cuda.Kernel({SOURCE!r}, 'act')\n"
    start += "x = ok.tensor([0], 'int32', 'sim')\nk.launch(1, 1, x, 0)\n"
    return [sys.executable, "-c", start + body]


@pytest.mark.parametrize("delay", [0, 1], ids=["as it starts", "in a kernel"])
def test_the_worker_ends_with_a_parent_that_is_killed(delay):
    # The worker gets the parent's stderr, so reading that to its end waits for both to go.
    body = f"""
import pickle, subprocess, threading
from opkit.backends.cuda.devices import driver
driver("sim")._worker.stop()
popen, dump = subprocess.Popen, pickle.dump
subprocess.Popen = lambda command, **options: popen(command, **options | {{"stderr": 2}})
def send(job, pipe):
    dump(job, pipe), pipe.flush()
    threading.Timer({delay}, os.kill, (os.getpid(), 9)).start()
pickle.dump = send
k.launch(1, 1, x, 2, timeout=100)
"""
    done = subprocess.run(script(body), capture_output=True, timeout=60)
    assert abs(done.returncode) == 9, done.stderr


@posix
def test_a_forked_child_has_memory_of_its_own():
    body = """
if os.fork() == 0:
    y = ok.tensor([5], 'int32', 'sim')
    k.launch(1, 1, y, 0)
    try:
        x.item()
    except ok.DeviceError:
        print(y.item())
    raise SystemExit
os.wait()
k.launch(1, 1, x, 0)
print(x.item())
"""
    done = subprocess.run(script(body), capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["6", "2"], done.stderr


def test_launches_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(counted, [20] * 4)) == [20] * 4


def test_memory_grows_under_a_running_worker_and_is_copied_deeply():
    x = ok.tensor([3], "int32", "sim")
    ACT.launch(1, 1, x, 0)
    large, twin = ok.empty(2**27, "int32", "sim"), copy.deepcopy(x)
    with pytest.raises(ok.cuda.KernelFault, match="uninitialised"):
        ACT.launch(1, 1, large[-1:], 0)
    ACT.launch(1, 1, twin, 0)
    assert (x.item(), twin.item()) == (4, 5)
    with pytest.raises(ok.AllocationError):
        ok.empty(2**50, device="sim")


def test_a_damaged_cache_entry_is_built_again(monkeypatch, tmp_path):
    monkeypatch.setenv("OPKIT_CACHE_DIR", str(tmp_path))
    _, facts = compiler.kernel(SOURCE, "act")
    (entry,) = (tmp_path / "sim").iterdir()
    entry.write_bytes(damaged := entry.read_bytes()[:-100])
    assert compiler.kernel(SOURCE, "act")[1] == facts
    assert entry.read_bytes() != damaged


def test_nothing_is_left_open_at_exit():
    script = "import opkit as ok; kept = ok.tensor([1.0], device='sim')"
    done = subprocess.run([sys.executable, "-X", "dev", "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_long_launch_shows_how_many_blocks_are_done(monkeypatch, capsys):
    source = "__global__ void spin() { while (blockIdx.x == 3) {} }"
    kernel = ok.cuda.Kernel(source, "spin")
    kernel.launch(1, 1)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(progress._Log, "interval", 0)
    monkeypatch.delenv("OPKIT_PROGRESS", raising=False)
    with pytest.raises(ok.cuda.KernelFault, match="timeout"):
        kernel.launch(5, 1, timeout=0.4)
    assert "simulating the blocks of spin, 3 of 5" in capsys.readouterr().err
