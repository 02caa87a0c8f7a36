"""A user's wrong C++ is reported with its line, and right C++ raises no alarm."""

import numpy as np
import pytest

import opkit as ok

N = 40
HEAD = "void f(ok::Range items, const float* x, float* y, int n, const ok::int64* lens, int how) {"
EACH = "for (ok::int64 i = items.begin; i < items.end; ++i)"
HELPERS = """using Eight = float __attribute__((vector_size(32)));
extern "C" void* memcpy(void*, const void*, __SIZE_TYPE__);
int deep(int k) { return k < 0 ? 0 : 1 + deep(k + 1) + deep(k + 2); }
struct Pair { float a, b; };
Pair swapped(Pair p) { return {p.b, p.a}; }
struct Big { float v[9]; };
float last(Big big) { return big.v[8]; }
void add_to(float& total, float term) { total += term; }
thread_local float own[4];
"""
WRONG = [
    ("y[i] = x[i + 1];", "out-of-bounds", r"reads x\[40\], but x has 40 elements"),
    ("y[i - 1] = x[i];", "out-of-bounds", r"writes y\[-1\]"),
    ("y[i] = x[i << 30];", "out-of-bounds", r"reads x\[\d+\]"),
    ("y[i] = x[y - x];", "out-of-bounds", r"reads x\["),
    ("y[i] = lens[2];", "out-of-bounds", "lens has 2 elements"),
    ("for (int k = 0; k < 8; ++i) y[0] += x[i];", "out-of-bounds", r"x\[40\]"),
    ("for (const float* p = x;; ++p) y[i] += *p;", "out-of-bounds", r"x\[40\]"),
    ("float part[8]; part[i] = 1;", "out-of-bounds", r"writes part\d*\[30\], but"),
    ("float few[2]; for (float* p = few;; ++p) *p = 0;", "out-of-bounds", r"few\d*\[2\]"),
    ("float any[n]; any[n] = 1;", "out-of-bounds", "has 160 bytes"),
    ("static const float table[3] = {1, 2, 3}; y[i] = table[i];", "out-of-bounds", "3 elements"),
    ("memcpy(y + i, x + i, 4 * n);", "out-of-bounds", "but x has 40"),
    ("*reinterpret_cast<float*>(lens[0]) = 1;", "out-of-bounds", "not null"),
    ("y[i] = (*(const Eight*)(x + 1 + (ok::int64(x) & 4) / 4))[0];", "misaligned", "vector"),
    ("y[0] += x[i];", "race", r"reads y\[0\], which a call on other items writes"),
    ("static float kept; kept = x[i]; y[i] = kept;", "race", "kept"),
    ("for (int k = 0; k < n; k += lens[0]) for (int j = 0; j < 9; ++j) y[i] = 1;", "timeout", ""),
    ("y[i] = n / lens[0];", "crash", "divides an integer by zero"),
    ("__builtin_trap();", "crash", "traps"),
    ("reinterpret_cast<void (*)()>(lens[1])();", "crash", "bad address"),
]
RIGHT = [
    "y[i] = x[i];",
    "const float* end = x + n; y[i] = end[i - n];",
    "float a[2][3] = {}, t = 0; a[1][2] = x[i]; add_to(t, a[1][2]); y[i] = t;",
    "y[i] = swapped({0, x[i]}).a; Big big = {}; big.v[8] = y[i]; y[i] = last(big);",
    "float any[n]; for (int k = 0; k < n; ++k) any[k] = x[k]; y[i] = any[i];",
    "const auto copy = [&](ok::int64 k) { memcpy(y + k, x + k, 4); }; copy(i);",
    "Eight v = {}; v[3] = x[i]; v = v + v; y[i] = v[3] / 2 + ok::exp(0.f) - 1;",
    "own[i % 4] = x[i]; y[i] = own[i % 4];",
    "switch (lens[1]) { case 8: y[i] = x[i]; break; default: y[i] = -1; }",
]


def kernel(bodies):
    """One kernel for all the cases, so that it is compiled once. Each has a line of its own."""
    cases = [f"  if (how == {k}) {EACH} {{ {body} }}" for k, body in enumerate(bodies)]
    return ok.cpu.Kernel("\n".join([HELPERS + HEAD, *cases, "}"]), "f")


FAULTY = kernel([*(body for body, _, _ in WRONG), "y[i] = deep(0);"])
FIRST_LINE = HELPERS.count("\n") + 2


def launch(kernel, how):
    x, y = ok.tensor(np.arange(N), "float32"), ok.tensor(np.zeros(N), "float32")
    kernel.launch(N, x, y, N, (0, 8), how)
    return y.tolist()


@pytest.mark.filterwarnings("ignore:the compiler warns")
@pytest.mark.parametrize("how", range(len(WRONG)), ids=[body for body, _, _ in WRONG])
def test_a_fault_is_reported_with_its_line(how):
    body, kind, words = WRONG[how]
    with (
        ok.cpu.checked(timeout=0.2),
        pytest.raises(ok.cuda.KernelFault, match=words or None) as caught,
    ):
        launch(FAULTY, how)
    assert (caught.value.kind, caught.value.line) == (kind, FIRST_LINE + how)
    assert body[:20] in str(caught.value)


@pytest.mark.filterwarnings("ignore:the compiler warns")
def test_endless_recursion_is_reported():
    with ok.cpu.checked(), pytest.raises(ok.cuda.KernelFault, match=r"line 3.*overflows its stack"):
        launch(FAULTY, len(WRONG))


@pytest.mark.parametrize("how", range(len(RIGHT)), ids=RIGHT)
def test_a_right_kernel_gives_its_result(how):
    with ok.cpu.checked():
        assert launch(kernel(RIGHT), how) == list(range(N))


def test_atomics_and_reversed_strides_raise_no_alarm():
    source = """void f(ok::Range items, const int* x, int* total) {
      for (auto i = items.begin; i < items.end; ++i) __atomic_fetch_add(total, x[-i], 0);
    }"""
    x, total = ok.from_numpy(np.arange(9, dtype=np.int32)[::-1]), ok.tensor([0], "int32")
    add = ok.cpu.Kernel(source, "f", strided=True)
    with ok.cpu.checked():
        add.launch(9, x, total)
        assert total.tolist() == [36]
        with pytest.raises(ok.cuda.KernelFault, match=r"x\[-9\], but x spans elements -8 to 0"):
            add.launch(10, x, total)


def test_a_loop_that_never_moves_is_warned_of_and_kept():
    source = """void f(ok::Range, const float* x, float* y, int n) {
      float t = 0;
      for (int i = 0; i < n; i + 1) t += x[i];
      *y = t;
    }"""
    x = ok.tensor([1.0, 2.0])
    with pytest.warns(RuntimeWarning, match=r"kernel.cpp:3:\d+: warning"):
        (stuck := ok.cpu.Kernel(source, "f")).launch(1, x, x, 0)
    with ok.cpu.checked(timeout=0.1), pytest.raises(ok.cuda.KernelFault, match="timeout at line 3"):
        stuck.launch(1, x, x, 2)


def test_an_edited_header_is_compiled_again(tmp_path):
    outer, inner = tmp_path / "outer é.h", tmp_path / "inner.h"
    outer.write_text('#include "inner.h"\n')
    source = f'#include "{outer.as_posix()}"\nvoid f(ok::Range, int* y) {{ *y = VALUE; }}'
    same, y = ok.cpu.Kernel(source, "f"), ok.tensor([0], "int32")
    for value in (1, 2):
        inner.write_text(f"#define VALUE {value}\n")
        same.launch(1, y)
        assert y.tolist() == [value]
