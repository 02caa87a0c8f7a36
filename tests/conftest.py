"""Oracles, and settings that keep property tests seeded and quick."""

import functools
import gc
import os
import pickle
import signal

import pytest
from hypothesis import settings
from optional_packages import oracle

import opkit as ok

settings.register_profile("opkit", derandomize=True, deadline=None, database=None)
settings.load_profile("opkit")


def pytest_configure(config):
    os.environ["OPKIT_PROGRESS"] = "0"  # or what a test finds on stderr would depend on the load
    # A job that a shell starts in the background ignores Ctrl-C, and so would the tests' children.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Containers often set this, and then each child process would compile all of opkit again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Each worker has one core's worth of time, and these libraries' idle threads spin.
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_finish():
    # The tests and their modules stay to the end, and each full collection would go through them.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def torch():
    module = oracle("torch")
    module.set_num_threads(1)
    return module


@pytest.fixture(scope="session")
def onnxruntime():
    return oracle("onnxruntime")


@pytest.fixture(scope="session")
def recorded_calls(torch, tmp_path_factory):
    """The calls of opkit's operators that PyTorch's own operator samples make."""
    import opinfo

    # Recording is slow, so a worker takes what another has saved in the folder above its own.
    own = tmp_path_factory.getbasetemp()
    shared = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "calls.pickle"
    if not shared.exists():
        found = opinfo.record()
        (own / "calls.partial").write_bytes(pickle.dumps(found))
        (own / "calls.partial").replace(shared)
    return opinfo.all_calls(pickle.loads(shared.read_bytes()))


@pytest.fixture(scope="session", autouse=True)
def compile_cache(pytestconfig, tmp_path_factory):
    """Not the user's own cache, but pytest's, so that a second run does not compile again."""
    cache = getattr(pytestconfig, "cache", None)
    folder = cache.mkdir("kernels") if cache else tmp_path_factory.mktemp("kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPKIT_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(params=["portable", "optimized"])
def library(request):
    """Run the test once on each CPU kernel library."""
    with ok.kernel_library(request.param):
        yield request.param


@pytest.fixture
def lib():
    """A library in the namespace "demo" that is undone after the test."""
    with ok.Library("demo", "test") as opened:
        yield opened


@pytest.fixture(params=["sim", "cuda"])
def cuda_device(request):
    """Run the test on the simulator, and on a GPU where there is one."""
    if request.param == "cuda" and (reason := why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")
    return request.param


@functools.cache
def why_no_gpu():
    try:
        ok.empty(1, device="cuda")
    except ok.DeviceError as error:
        return str(error).splitlines()[0]
    return None


@pytest.fixture
def set_threads():
    """`ok.cpu.set_num_threads`, undone after the test."""
    before = ok.cpu.get_num_threads()
    yield ok.cpu.set_num_threads
    ok.cpu.set_num_threads(before)
