"""Libraries for each system. macOS cannot be run here, so its libraries are linked and read."""

import re
import struct
from pathlib import Path

import pytest

import opkit as ok
from opkit.backends.cpu import cache, checked, codegen, program, toolchain
from opkit.backends.cpu.targets import Target
from opkit.backends.cuda.simulator import compiler as simulator

pytestmark = pytest.mark.slow

MACS = [Target("darwin", "aarch64"), Target("darwin", "x86_64")]
PROCESSORS = {"aarch64": "-mcpu=apple-m1", "x86_64": "-march=skylake"}
USES_THE_C_LIBRARY = """#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
volatile float two = 2;
float at_start = sqrtf(8 * two);
thread_local float own = 5;
void f(ok::Range, float* y) {
  char* text = (char*)malloc(32);
  snprintf(text, 32, "%.1f", 1.25 * two);
  volatile float large[50000];
  large[0] = strtof(text, nullptr), own += 1;
  y[0] = large[0], y[1] = strlen(text), y[2] = at_start, y[3] = own;
  y[4] = hypotf(3, at_start), y[5] = fabsf(ldexpf(-two, 2)), y[6] = cosf(two - 2);
  free(text);
}"""
HEADER = Path(simulator.HERE, "include/maths.h").read_text(encoding="utf-8")
USES_ALL_MATHS = f"""__global__ void k(double* x) {{
  {"".join(f"x[0] += {name}(x[1]);" for name in re.findall(r"(?m)^OPKIT_C1.(.*).$", HEADER))}
  {"".join(f"x[0] += {name}(x[1], x[2]);" for name in re.findall(r"(?m)^OPKIT_C2.(.*).$", HEADER))}
  x[0] += fma(x[1], x[2], x[3]) + fmaf(x[1], x[2], x[3]) + ldexp(x[1], 2);
  x[0] += nextafter(x[1], x[2]) + nextafterf(x[1], x[2]);
}}"""


def clang(target):
    flags = [flag for flag in toolchain.FLAGS if not flag.endswith("=native")]
    return toolchain.zig_clang(toolchain.find_zig(), (*flags, PROCESSORS[target.processor]), target)


def load_commands(library):
    """The kinds of a Mach-O file's commands, which tell the loader what to do."""
    magic, _, _, kind, count = struct.unpack_from("<5I", library)
    assert (magic, kind) == (0xFEEDFACF, 6)  # a dynamic library of 64 bits
    place = 32
    for _ in range(count):
        command, size = struct.unpack_from("<2I", library, place)
        place += size
        yield command


@pytest.mark.parametrize("target", MACS, ids=lambda target: target.processor)
def test_every_kind_of_library_links_for_macos(target):
    compiler, text = clang(target), program.whole_text(USES_THE_C_LIBRARY, "f")
    loop = ok.kernels.generated_source(ok.ops.aten.exp, ok.empty(1 << 20, "float16"))
    libraries = {
        "reset": compiler.compile(cache.runtime_source()).output,
        "row": compiler.compile(codegen.headers() + loop).output,
        "opkit_task": compiler.compile(text).output,
        "opkit_checked_task": compiler.compile(checked.with_checks(text, compiler).code, "k.ll")[0],
        "opkit_launch": simulator.build_runtime(target),
        "opkit_run": simulator.build_kernel(simulator.host_ir(USES_ALL_MATHS, "k")[0], target),
    }
    for entry, library in libraries.items():
        assert f"\0_{entry}\0".encode() in library and b"/usr/lib/libSystem.B.dylib" in library
        if target.processor == "aarch64":  # Apple's processors run only code with a signature
            assert 0x1D in load_commands(library)


def test_a_function_that_macos_lacks_does_not_link():
    with pytest.raises(ok.CompileError, match="undefined symbol: _exp10f"):
        clang(MACS[0]).compile('extern "C" float exp10f(float); float f() { return exp10f(2); }')


@pytest.mark.parametrize(
    "target", [*MACS, Target("linux", "aarch64"), Target("linux", "x86_64")], ids="-".join
)
def test_the_signal_handlers_agree_with_the_systems_own_headers(target):
    text = codegen.own_file("signals_posix.cpp")
    ours = text[text.index("using Handler") : text.index('extern "C" {')]
    names = sorted(set(re.findall(r"\b(SIG[A-Z]+|SA_[A-Z]+) =", ours)))
    fields = {
        ("Action", "struct sigaction"): {"mask": "sa_mask", "flags": "sa_flags"},
        ("Stack", "stack_t"): {"base": "ss_sp", "size": "ss_size", "flags": "ss_flags"},
    }
    claims = [f"our_{name} == {name}" for name in names]
    for (our, their), pairs in fields.items():
        claims.append(f"sizeof({our}) == sizeof({their})")
        claims += [f"offsetof({our}, {a}) == offsetof({their}, {b})" for a, b in pairs.items()]
    claims += ["sizeof(Key) == sizeof(pthread_key_t)", "sizeof(pthread_t) == sizeof(long)"]
    claims += ["sizeof(jmp_buf) <= sizeof(ok::Exit::registers)", "CLOCKS_PER_SEC == 1000000"]
    source = [
        *(f"#include <{name}.h>" for name in ("pthread", "setjmp", "signal", "stddef", "time")),
        codegen.headers() + codegen.own_file("signals.h"),
        "using ok::uint64;" + re.sub(r"\b(SIG[A-Z]+|SA_[A-Z]+) =", r"our_\1 =", ours),
        *(f"static_assert({claim});" for claim in claims),
    ]
    assert len(names) == 11
    clang(target).translate("\n".join(source), "-S")


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_exception_handler_agrees_with_windows_own_headers(processor):
    text = codegen.own_file("signals_windows.cpp")
    ours = text[text.index("#if defined(__x86_64__)") : text.index('extern "C" {')]
    names = re.findall(r"\b([A-Z_]+) = ", ours)
    claims = [f"ours::{name} == EXCEPTION_{name}" for name in names]
    claims += ["sizeof(ours::Context) == sizeof(CONTEXT)"]
    claims += ["sizeof(CONTEXT) <= sizeof(ok::Exit::registers)"]
    if processor == "x86_64":
        for our, their in {"flags": "ContextFlags", "rip": "Rip"}.items():
            claims.append(f"offsetof(ours::Context, {our}) == offsetof(CONTEXT, {their})")
    source = [
        codegen.headers() + codegen.own_file("signals.h"),
        f"namespace ours {{ using ok::uint64;\n{ours}}}",
        "#include <stddef.h>\n#include <windef.h>\n#include <winbase.h>",
        *(f"static_assert({claim});" for claim in claims),
    ]
    assert len(names) == 10
    clang(Target("win32", processor)).translate("\n".join(source), "-S", "-fhosted")


def test_a_kernel_may_use_the_c_library():
    y = ok.empty(7)
    ok.cpu.Kernel(USES_THE_C_LIBRARY, "f").launch(1, y)
    assert y.tolist() == [2.5, 3, 4, 6, 5, 8, 1]


def test_a_function_that_no_library_has_is_named():
    kernel = ok.cpu.Kernel('extern "C" void absent(); void f(ok::Range) { absent(); }', "f")
    with pytest.raises(ok.CompileError, match=r"undefined symbol: _?absent"):
        kernel.launch(1)


def test_the_simulator_finds_all_its_maths():
    x = ok.tensor([0, 0.5, 2, 3], "float64", "sim")
    ok.cuda.Kernel(USES_ALL_MATHS.replace("acosh(x[1])", "acosh(x[2])"), "k").launch(1, 1, x)
    assert 0 < x[0].item() < 100
