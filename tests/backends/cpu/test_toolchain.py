"""The compiler and the cache, in fresh processes, under conditions that real machines have."""

import os
import shlex
import shutil
import subprocess
import sys
import time

import pytest

from opkit.backends.cpu import cache, codegen, toolchain

pytestmark = pytest.mark.slow

SOURCE = f"{codegen.headers()}OK_EXPORT int answer() {{ return 42; }}"
RUN = """
import opkit as ok
x = ok.tensor(bytearray(1 << 21), "float32")
assert (x.exp().numpy() == 1).all()
explanation = ok.explain(ok.ops.aten.exp, x)
print(explanation.library, explanation.library_why, sep=": ")
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork or a shell script")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    cache.working_compiler()  # first, so that the folder holds only what the test puts there
    path = tmp_path / "a cache; $HOME's [é]"
    monkeypatch.setenv("OPKIT_CACHE_DIR", str(path))
    return path


def start(code=RUN, cwd=None, **env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    return subprocess.Popen([sys.executable, "-c", code], cwd=cwd, env=os.environ | env, **pipes)


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out, err


def runs_optimized(code=RUN, **options):
    out, err = finish(start(code, **options))
    return out.startswith("optimized") and not err


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_processes_fill_one_cache_at_once_and_the_next_compiles_nothing(folder):
    for process in [start() for _ in range(3)]:
        assert finish(process)[0].startswith("optimized")
    before = stamps(folder)
    assert {path.suffix for path in before} == {".so"}
    assert runs_optimized()
    assert stamps(folder) == before


def test_a_corrupt_entry_is_built_again(folder):
    assert runs_optimized()
    for path, kept in zip(stamps(folder), (0, 0.5), strict=True):  # the headers, and exp
        data = path.read_bytes()
        path.write_bytes(data[: int(len(data) * kept)])
        path.with_name("killed.partial").write_bytes(data[:100])
    assert runs_optimized()
    mended = stamps(folder)
    assert runs_optimized()
    assert stamps(folder) == mended


def test_a_cache_that_cannot_be_made(folder, tmp_path):
    folder.write_text("a file is in the way, which stops even root")
    scratch = tmp_path / "temporary files"
    scratch.mkdir()
    assert runs_optimized(TMPDIR=str(scratch), HOME=str(folder))
    for _ in range(300):  # on Windows, the folder goes just after the process
        if any(scratch.iterdir()):
            time.sleep(0.1)
    assert not list(scratch.iterdir())


def test_a_read_only_cache_is_read_and_left_alone(folder, monkeypatch):
    compiler = cache.working_compiler()
    cache.load(SOURCE, compiler)
    before, make = stamps(folder), type(folder).mkdir

    def refuse(path, **options):  # permissions would not stop root
        if folder in path.parents:
            raise PermissionError(path)
        make(path, **options)

    monkeypatch.setattr(type(folder), "mkdir", refuse)
    assert cache.load(SOURCE.replace("return 42", "return 43"), compiler).answer() == 43
    monkeypatch.setattr(toolchain.Compiler, "compile", None)
    assert cache.load(SOURCE, compiler).answer() == 42
    assert stamps(folder) == before


def test_entries_are_kept_apart_by_source_processor_and_compiler(folder, monkeypatch):
    compiler = cache.working_compiler()
    cache.load(SOURCE, compiler)
    cache.load(SOURCE, compiler)
    cache.load(f"{SOURCE}\n", compiler)
    cache.load(SOURCE, compiler._replace(command=(*compiler.command, "-DOTHER")))
    monkeypatch.setattr(toolchain, "processor", lambda: "another processor")
    cache.load(SOURCE, compiler)
    assert len(list(folder.iterdir())) == 4


@pytest.mark.parametrize(
    ("setting", "why"),
    [
        ("no-such-compiler", "cannot be found"),
        ("'open", "cannot be found"),
        (sys.executable, "failed"),
    ],
)
def test_a_compiler_that_does_not_work_means_portable_kernels_and_one_note(folder, setting, why):
    out, err = finish(start(RUN * 2, OPKIT_CXX=setting))
    assert out.startswith("portable: there is no working C++ compiler") and why in out
    assert err.count("RuntimeWarning: opkit uses its portable kernels") == 1


def test_no_compiler_at_all(folder):
    out, _ = finish(start(f"import sys; sys.modules['ziglang'] = None{RUN}", PATH="", OPKIT_CXX=""))
    assert out.startswith("portable") and "neither the ziglang package nor a system" in out


def test_a_small_call_never_looks_for_a_compiler(folder):
    assert finish(start("import opkit as ok; ok.tensor([1.0]).exp()", OPKIT_CXX="none")) == ("", "")
    assert not folder.exists()


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a system compiler")
def test_a_system_compiler(folder):
    assert runs_optimized(OPKIT_CXX="c++")


@posix
@pytest.mark.parametrize("setting", ["./my tools/c++", "'./my tools/c++' -DEXTRA"])
def test_a_compiler_on_a_relative_path_with_spaces(folder, tmp_path, setting):
    script = tmp_path / "my tools" / "c++"
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec {shlex.join(cache.working_compiler().command)} "$@"\n')
    script.chmod(0o755)
    assert runs_optimized(cwd=tmp_path, OPKIT_CXX=setting)


@posix
def test_a_forked_child_computes_compiles_and_exits(folder):
    code = f"""{RUN}
import os, signal, sys, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # of any fork in a process with threads
sys.stdout.flush()
if os.fork() == 0:
    signal.alarm(120)
    assert (x.exp().numpy() == 1).all() and not x.tanh().numpy().any()
    assert not os.path.isdir("/proc") or len(os.listdir("/proc/self/task")) > 1
    sys.exit()
assert os.wait()[1] == 0 and (x.exp().numpy() == 1).all()
"""
    assert runs_optimized(code, OPKIT_NUM_THREADS="2")


def test_a_bad_thread_setting_is_named_and_changes_nothing(folder):
    code = """
import opkit as ok
out = ok.tensor([7.0])
try:
    ok.ops.aten.exp.out(ok.empty(1 << 21), out=out)
except ok.InvalidValueError as error:
    print(error, out.tolist())
"""
    out, _ = finish(start(code, OPKIT_NUM_THREADS="two"))
    assert out == "aten::exp.out: OPKIT_NUM_THREADS must be 1 or more, found 'two'. [7.0]\n"


@posix
def test_a_killed_compile_leaves_a_cache_that_works(folder, tmp_path):
    script = tmp_path / "slow"
    script.write_text(f"#!/bin/sh\necho half > kernel.so\ntouch {tmp_path}/began\nsleep 5\n")
    script.chmod(0o755)
    process = start(OPKIT_CXX=str(script), OPKIT_PROGRESS="1", TMPDIR=str(tmp_path))
    assert process.stderr.readline().startswith("opkit: compiling a kernel")
    process.kill()
    process.communicate()
    assert (tmp_path / "began").exists() and not stamps(folder) and runs_optimized()


def test_a_call_while_python_shuts_down(folder):
    code = f"import atexit{RUN}atexit.register(lambda: x.exp().numpy().all() or 1 / 0)"
    assert runs_optimized(code, OPKIT_NUM_THREADS="2")
