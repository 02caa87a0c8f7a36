"""Whole programs, through `opkit cuda`. They are few, since each takes a second to compile."""

import functools
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from opkit.backends.cuda.cards import DEFAULT_CARD
from opkit.backends.cuda.programs import runner, spelling
from opkit.backends.cuda.programs.build import Options, build
from opkit.backends.cuda.programs.device_code import _function_name
from opkit.backends.cuda.programs.messages import Notes
from opkit.cli import main

HERE = Path(__file__).parent
SLIPS = HERE / "slips.cu"


def marked(word):
    """The place of the line of slips.cu whose comment has this word."""
    lines = SLIPS.read_text(encoding="utf-8").splitlines()
    (number,) = [i for i, line in enumerate(lines, 1) if word in line.partition(";  ")[2].split()]
    return f"slips.cu:{number}"


@functools.cache
def built_slips():
    return build([SLIPS], Options(DEFAULT_CARD))


@pytest.fixture
def slip(capfd, monkeypatch):
    """Runs a case. The file is built once, since even looking for changes to it takes a while."""
    monkeypatch.setattr(runner, "build", lambda files, options: built_slips())
    monkeypatch.chdir(HERE)

    def run(case, *options):
        status = main(["cuda", "slips.cu", *options, "--", case])
        out, err = capfd.readouterr()
        assert out.split() == ["started"]
        return status, err

    return run


def test_a_right_program_has_its_own_output_input_and_status():
    words = "tour.cu", "tour_sum.cpp", "-I", "include", "-DN=100", "--", "there"
    command = [sys.executable, "-m", "opkit", "cuda", *words]
    done = subprocess.run(command, cwd=HERE, input="hi", capture_output=True, encoding="utf-8")
    assert done.stdout.splitlines() == [
        f"sum {sum(range(100)) * 2 * 5}, timed 1",
        "launched",  # a kernel's printf waits for the host to synchronise
        "total 106, -4.68 1.76",
        "symbols 106 8",
        *["cudaErrorInvalidConfiguration"] * 2,
        *["cudaErrorInvalidValue"] * 2,
        "cudaSuccess",
        "106 on 80, 2 blocks",
        "cudaErrorCooperativeLaunchTooLarge",
        "cudaSuccess",
        "from the next block 2",
        "column 357",
        "hi there",
    ], done.stderr
    assert done.returncode == 3
    assert "say nothing about a GPU" in done.stderr
    assert "warning" not in done.stderr


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        ("overrun", "out-of-bounds", "reads x[8], but x has 8 elements"),
        ("managed_overrun", "out-of-bounds", "the 32 bytes from cudaMallocManaged"),
        ("host_pointer", "out-of-bounds", "a host pointer for x"),
        ("freed", "use after free", f"d_x, the 32 bytes from cudaMalloc at {marked('made')}"),
        ("unwritten", "uninitialised", "x points into d_y"),
        ("host_read", "device pointer on the host", "byte 8 of d_x"),
        ("host_memcpy", "device pointer on the host", marked("made")),
        ("host_freed", "use after free", "byte 4 of managed"),
        ("long_copy", "out-of-bounds", "reads 32 bytes at offset 4 of d_x"),
        ("short_host", "out-of-bounds", "a block on the host that has 8"),
        ("direction", "wrong direction", "the source is on the device"),
        ("double_free", "double free", "d_x"),
        ("wrong_free", "invalid free", "Use cudaFree."),
        ("plain_free", "invalid free", "Use cudaFree."),
        ("deleted", "invalid free", "Use cudaFreeHost."),
        ("symbol_copy", "wrong direction", "table is only a stand-in"),
        ("symbol_given", "out-of-bounds", "table is only a stand-in"),
        ("early_read", "race", "reads byte 28 of managed"),
        ("early_memcpy", "race", "while add_one, launched at slips.cu:"),
        ("early_variable", "race", "byte 4 of counts, a __managed__ variable"),
        ("early_result", "race", "may still be writing it"),
        ("early_reuse", "race", "may still be reading it"),
        ("other_stream", "race", "Wait for it first"),
        ("old_event", "race", "Wait for it first"),
        ("null", "crash", "SIGSEGV"),
        ("abort", "crash", "SIGABRT"),
        ("bad_source", "crash", "SIGSEGV"),
    ],
)
def test_a_fault_names_its_line(slip, case, kind, words):
    status, err = slip(case)
    assert status == 1
    assert f"{kind} at {marked(case)}: " in err
    assert words in err


def test_a_full_stack_on_the_host_is_a_crash(slip):
    status, err = slip("recursion")
    assert status == 1
    assert re.search(r"crash at slips.cu:\d+: .* overflows its stack", err)


@pytest.mark.parametrize(
    ("theirs", "ours", "note"),
    [(0xFFFFFFFE, -2, ""), (0xC000013A, 130, ""), (0xC0000374, -0x3FFFFC8C, "0xc0000374.\n")],
)
def test_the_exit_statuses_of_windows(capsys, theirs, ours, note):
    assert runner._exit_status(theirs, Notes()) == ours
    assert capsys.readouterr().err.rpartition(" ")[2] == note


def test_a_race_between_two_parameters_that_are_one_allocation(slip):
    status, err = slip("race")
    assert status == 1
    assert f"writes it at {marked('race')}, in no fixed order" in err


def test_a_function_pointer_from_elsewhere_is_refused(slip):
    status, err = slip("function")
    assert status == 1
    assert "apply: the simulator does not model a call through a pointer" in err


@pytest.mark.parametrize(
    "symbol", ["@add", "@_Z3addP1P", "@_ZL3add4Span", "@_ZN12_GLOBAL__N_13addIfEEv4Span"]
)
def test_a_kernel_is_called_by_its_own_name_and_not_by_a_parameters_type(symbol):
    assert _function_name(symbol) == "add"


def test_what_a_program_leaves_undone_is_a_warning(slip):
    assert slip("none") == (0, "")
    status, err = slip("leak")
    assert (status, err.count("\n")) == (0, 1)
    assert f"never frees d_x, the 32 bytes from cudaMalloc at {marked('made')}" in err
    status, err = slip("unchecked")
    assert status == 0
    assert f"launch at {marked('unchecked')} failed with cudaErrorInvalidConfiguration" in err


def test_a_host_that_waits_in_any_way_is_in_no_race(slip):
    assert slip("waits") == (0, "")


@pytest.mark.parametrize(
    ("case", "warnings"),
    [
        ("untimely", [f"cudaEventElapsedTime at {marked('untimely')} may fail on a GPU"]),
        ("symbol_read", [f"at {marked('symbol_read')} the host uses table"]),
        ("const_read", []),
        ("lost_output", ["ends without waiting for a kernel that prints"]),
        (
            "skipped",
            [f"{marked(word)} the host reads a value" for word in ("skipped", "skipped_alone")],
        ),
    ],
)
def test_what_may_go_wrong_on_a_gpu_is_a_warning(slip, case, warnings):
    status, err = slip(case)
    assert status == 0
    found = re.findall(r"warning: (?!leak).*", err)
    assert all(words in line for words, line in zip(warnings, found, strict=True))


def test_keep_going_reports_each_fault_once_and_finishes(slip):
    status, err = slip("several", "--keep-going")
    assert status == 1
    assert re.findall(r"out-of-bounds at (\S+):", err) == [
        marked(word) for word in ("overrun", "race", "several")
    ]
    assert "leak" not in err  # it came to its cudaFree


@pytest.mark.skipif(sys.platform == "win32", reason="there, Ctrl-C goes to a whole console")
def test_ctrl_c_ends_the_program():
    command = [sys.executable, "-m", "opkit", "cuda", "slips.cu", "--", "endless"]
    with subprocess.Popen(command, cwd=HERE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"started\n"
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=30)[0] == b""  # the program held the pipe open too
    assert child.returncode == 130


@pytest.mark.parametrize(
    ("name", "source", "words"),
    [
        ("a.cu", None, "there is no file 'a.cu'"),
        ("a.h", "", "a header comes in by #include"),
        ("a.cpp", "\nint main() { return x; }", "a.cpp:2:21: error: use of undeclared"),
        ("a.cpp", "#include <cublas_v2.h>\ncublasHandle_t h;", "a.cpp:2: the simulator does not"),
        ("a.cpp", "int a = __fadd_rz(1, 2);", "directed rounding, found at a.cpp:1"),
        ("a.cpp", "#include <omp.h>\nint a = omp_get_thread_num();", "does not model OpenMP"),
        ("a.cu", "__global__ void k() { k<<<1, 1>>>(); }", "does not model launches from a kernel"),
        ("a.cpp", "int f();\nint main() { return f(); }", "none of its files defines"),
    ],
)
def test_what_cannot_be_built(tmp_path, monkeypatch, capfd, name, source, words):
    monkeypatch.chdir(tmp_path)
    if source is not None:
        Path(name).write_text(source, encoding="utf-8")
    assert main(["cuda", name]) == 1
    assert words in capfd.readouterr().err


def test_an_edited_header_is_compiled_again_whatever_its_folder_is_called(tmp_path):
    (folder := tmp_path / "é b").mkdir()
    source = '\ufeff#include "n.h"\r\nint main() { return N; }\r\n'
    (folder / "a.cpp").write_bytes(source.encode())
    for number in (4, 5):
        (folder / "n.h").write_text(f"#define N {number}", encoding="utf-8")
        assert main(["cuda", str(folder / "a.cpp")]) == number


@pytest.mark.parametrize("encoding", ["utf-16", "gbk", "utf-8-sig"])
def test_visual_studios_launches_are_spelt_again_and_nothing_else_is(tmp_path, encoding):
    rest = '// 加法 << <1 >> > (\r\nfriend S& operator<< <V<V<T>> >(S&); auto s = "<< <1 >> > (";'
    (file := tmp_path / "a.cu").write_bytes(f"k<V<T>> << <1,\r\n2 >> > (x);{rest}".encode(encoding))
    expected = f"k<V<T>> <<< 1,\r\n2 >>>  (x);{rest}"
    assert spelling.for_clang(file) == expected.encode(encoding.replace("16", "8"))


def test_a_profile_of_each_kernels_first_launch_in_each_shape(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "twice.cu").write_text("""__global__ void twice(float* x) {
  x[threadIdx.x] *= 2;
}
int main() {
  float* x;
  cudaMalloc(&x, 256), cudaMemset(x, 0, 256);
  for (int i = 0; i < 4; i++) twice<<<1, i < 3 ? 64 : 8>>>(x);
  return cudaFree(x);
}""")
    assert main(["cuda", "twice.cu", "--profile"]) == 0
    err = capfd.readouterr().err
    assert err.count("the launch at twice.cu:7") == 2
    assert re.search(r"in twice.cu:\n +2 +global +read +2 +4 sectors +x\[threadIdx.x\] \*= 2;", err)
    assert re.findall(r"(?:FLOPs|global bytes) +(\d+)", err) == ["64", "512", "8", "64"]
