"""Registering in one thread while others call."""

import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import opkit as ok

X = ok.empty(1)


@pytest.fixture(autouse=True)
def _switch_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def while_registering(register, call, rounds=200):
    """Everything that three threads get from `call`, while two others run `register`."""
    done = threading.Event()

    def caller():
        seen = {call()}
        while not done.is_set():
            seen.add(call())
        return seen

    with ThreadPoolExecutor(5) as pool:
        callers = [pool.submit(caller) for _ in range(3)]
        try:
            list(pool.map(lambda name: [register(name) for _ in range(rounds)], "ab"))
        finally:
            done.set()
        return set().union(*(future.result() for future in callers))


def test_a_call_gets_one_of_the_kernels_that_are_registered(lib):
    op = lib.op("f(Tensor x) -> str", lambda x: "base")

    def register(name):
        with ok.Library("demo", name) as library:
            library.impl("f", lambda x: name, "CPU")
            library.op(f"f.{name}(str s) -> str", lambda s: s)

    assert while_registering(register, lambda: ok.ops.demo.f(X)) <= {"base", "a", "b"}
    assert op(X) == "base"
    assert (len(op.kernels), dir(ok.ops.demo.f)) == (1, ["default"])


def test_an_operator_that_comes_and_goes_either_runs_or_is_said_to_be_absent(lib):
    lib.impl("f.a", lambda x: "ran")

    def register(name):
        with ok.Library("demo", name) as library:
            library.define(f"f.{name}({'Tensor' if name == 'a' else 'str'} x) -> str")

    def call():
        try:
            return ok.ops.demo.f.a(X)
        except (ok.UnknownOperatorError, ok.RegistrationError):
            return "absent"

    assert while_registering(register, call, rounds=400) <= {"ran", "absent"}


def test_one_of_many_racing_definitions_wins(lib):
    barrier = threading.Barrier(6)

    def define(n):
        barrier.wait()
        try:
            return lib.op("f() -> int", lambda: n)
        except ok.RegistrationError:
            return None

    with ThreadPoolExecutor(6) as pool:
        (winner,) = [n for n, op in enumerate(pool.map(define, range(6))) if op]
    assert ok.ops.demo.f() == winner


def test_a_failed_block_undoes_its_own_threads_registrations_only(lib):
    with pytest.raises(KeyError), lib.all_or_nothing(), ThreadPoolExecutor() as pool:
        lib.define("mine() -> ()")
        pool.submit(lib.define, "theirs() -> ()").result(timeout=60)
        raise KeyError
    assert dir(ok.ops.demo) == ["theirs"]


def test_a_trace_sees_its_own_thread_only(lib):
    op = lib.define("f(Tensor x) -> int")
    lib.impl("f", lambda x: 1, "CPU")
    with ok.trace() as calls, ThreadPoolExecutor() as pool:
        assert pool.submit(op, X).result() == 1
    assert calls == []


FIRST_TOUCH = """
    import faulthandler, importlib, sys, threading, time
    from concurrent.futures import ThreadPoolExecutor
    import opkit as ok

    faulthandler.dump_traceback_later(60, exit=True)
    importing, inside = threading.Event(), threading.Event()

    class Pause:  # holds the importing thread, with the import lock, until the others are under way
        def find_spec(self, name, path, target=None):
            if name.startswith("opkit.kernels.aten.") and not importing.is_set():
                importing.set()
                inside.wait()
                time.sleep(0.2)

    def in_a_block():
        with ok.Library("demo").all_or_nothing():
            inside.set()
            return ok.ops.aten.exp.default

    def in_an_annotation():
        def kernel(x: "ok.ops.aten.exp and int") -> None: ...
        ok.Library("demo", "annotated").op("f(int x) -> ()", kernel)

    def override():
        ok.Library("aten").impl("neg", lambda x: ok.tensor(7), "CPU")

    sys.meta_path.insert(0, Pause())
    with ThreadPoolExecutor(6) as pool:
        first = pool.submit(lambda: {first})
        importing.wait()
        lookups = [lambda: ok.find_op("aten::exp"), lambda: ok.ops.aten.exp.default, in_a_block]
        others = [pool.submit(task) for task in (in_an_annotation, override, *lookups)]
        first.result()
        assert [task.result() for task in others][2:] == [ok.ops.aten.exp.default] * 3
    assert ok.ops.aten.neg(ok.tensor(1)).item() == 7
"""


@pytest.mark.parametrize("first", ["ok.ops.aten.exp", "__import__('opkit.kernels.aten')"])
def test_threads_that_first_touch_aten_together_do_not_deadlock(first):
    script = textwrap.dedent(FIRST_TOUCH).format(first=first)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
