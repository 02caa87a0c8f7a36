"""Stop ends native code, and a crash in it is an error. Each runs in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SETUP = '''
import _thread, os, signal, threading, time, warnings
import opkit as ok

warnings.simplefilter("ignore")
SOURCE = """
int deep(volatile int* k) { volatile int next = *k + 1; return next ? 1 + deep(&next) * *k : 0; }
void run(ok::Range items, volatile int* flags, int how) {
  flags[0] = 1;
  if (how == 0) for (;;) {}
  if (how == 1 && items.begin) for (int i = 0; i < flags[0]; i + 1) {}
  if (how == 1) while (!flags[1] && !items.begin && flags[2]++ < 1 << 26) {}
  if (how == 2) while (!flags[1]) {}
  if (how == 3) flags[1] = *(volatile int*)(long long)flags[2];
  if (how == 4) deep(flags);
  if (how == 5 && items.begin) __builtin_trap();
  if (how == 6) flags[1] = 7 / flags[2];
}"""
kernel, flags = ok.cpu.Kernel(SOURCE, "run"), ok.tensor([0, 0, 0], "int32")
kernel.launch(0, flags, 0)
ones = ok.tensor([1.0]).expand(1 << 20)


def still_works():
    flags.numpy()[:] = 0
    with ok.kernel_library("optimized"):
        assert ones.sum().item() == 1 << 20


def once_running(action):
    def wait():
        while not flags.numpy()[0]:
            time.sleep(0.01)
        time.sleep(0.05)
        action()

    threading.Thread(target=wait, daemon=True).start()


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def is_stopped(call, interrupt=ctrl_c):
    once_running(interrupt)
    try:
        call()
    except KeyboardInterrupt:
        still_works()
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.2)
        return time.process_time() - before < 0.05  # no thread is left spinning


still_works()
'''


def run(code, status=0):
    done = subprocess.run(
        [sys.executable, "-c", SETUP + code],
        env=os.environ | {"OPKIT_NUM_THREADS": "3"},
        capture_output=True,
        errors="replace",
        timeout=120,
    )
    assert done.returncode == status, done.stderr


def test_stop_ends_a_loop_on_any_thread():
    run("""
assert is_stopped(lambda: kernel.launch(1, flags, 0))
assert is_stopped(lambda: kernel.launch(3, flags, 0, cost=1e6))
assert is_stopped(lambda: kernel.launch(3, flags, 1, cost=1e6), _thread.interrupt_main)
with ok.cpu.checked(timeout=100):
    assert is_stopped(lambda: kernel.launch(1, flags, 0))
if hasattr(os, "fork"):
    if os.fork() == 0:
        os._exit(not is_stopped(lambda: kernel.launch(3, flags, 0, cost=1e6)))
    assert os.wait()[1] == 0
""")


@pytest.mark.parametrize("library", ["auto", "portable"])
def test_stop_ends_a_built_in_operator(library):
    run(f"""
huge = ok.tensor([1.0]).expand(10**6, 10**6)
for reduce in (huge.sum, huge.mean, lambda: ok.ops.aten.amax(huge, [1])):
    flags.numpy()[0] = 1
    with ok.kernel_library({library!r}):
        assert is_stopped(reduce)
""")


def test_a_signal_handler_that_does_not_raise_lets_the_kernel_finish():
    run("""
def release(*_):
    assert ones.sum().item() == 1 << 20
    flags.numpy()[1] = 1

signal.signal(signal.SIGINT, release)
once_running(ctrl_c)
kernel.launch(3, flags, 2, cost=1e6)
assert flags.tolist() == [1, 1, 0]
""")


def test_a_kernel_that_is_nudged_keeps_its_registers():
    run("""
import numpy as np

COUNT = '''void count(ok::Range, float* x, volatile int* flags) {
  float __attribute__((vector_size(1024))) held;  // in many registers
  __builtin_memcpy(&held, x, sizeof held);
  int turns = flags[0] = 1;
  for (; flags[1] < 3; ++turns) held += turns % 2 ? 1.f : -1.f;
  held -= float(turns % 2 == 0);
  __builtin_memcpy(x, &held, sizeof held);
}'''


def handler(*_):
    np.exp(np.arange(999.0) % 7).sum()  # which uses the same registers
    flags.numpy()[1] += 1
    if flags.numpy()[1] < 3:
        threading.Timer(0.01, ctrl_c).start()


signal.signal(signal.SIGINT, handler)
once_running(ctrl_c)
x = ok.tensor(np.arange(256), "float32")
ok.cpu.Kernel(COUNT, "count").launch(1, x, flags)
assert x.tolist() == [*range(256)]
""")


@pytest.mark.skipif(os.name != "posix", reason="only there can a stack have no limit")
def test_endless_recursion_is_an_error_on_a_stack_with_no_limit():
    run("""
import resource

resource.setrlimit(resource.RLIMIT_STACK, [resource.getrlimit(resource.RLIMIT_STACK)[1]] * 2)
try:
    kernel.launch(1, flags, 4)
except ok.cuda.KernelFault as fault:
    assert "stack" in str(fault)
else:
    raise AssertionError
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 4 << 20  # KiB
""")


def test_a_crash_is_an_error_and_the_next_call_works():
    run("""
import platform

crashes = [(3, "bad address"), (4, "stack"), (5, "traps")]
crashes += [(6, "by zero")] * (platform.machine() in ("x86_64", "AMD64"))  # Arm gives 0
for how, words in crashes:
    for _ in range(5):
        try:
            kernel.launch(3, flags, how, cost=1e6)
        except ok.cuda.KernelFault as fault:
            assert words in str(fault) and "ok.cpu.checked" in str(fault), fault
        else:
            raise AssertionError(how)
        still_works()
""")


def test_a_crash_outside_a_kernel_is_left_alone():
    if os.name == "posix":
        run("import ctypes; ctypes.string_at(8)", status=-signal.SIGSEGV)
    else:  # ctypes catches it there
        run("import ctypes, pytest; pytest.raises(OSError, ctypes.string_at, 8)")
