"""The optimized kernels, compiled for Arm on any machine: their inner loops are NEON code."""

import re

import pytest

import opkit as ok
from opkit.backends.cpu import codegen, program, toolchain
from opkit.backends.cpu.targets import Target
from opkit.core import dtypes

pytestmark = pytest.mark.slow

aten = ok.ops.aten
TARGETS = {"armv8": ("linux", "-mcpu=generic"), "apple-m1": ("darwin", "-mcpu=apple-m1")}
# A whole register of 16 bytes, as in `ldr q0` and `fadd v0.4s`. Apple writes that `fadd.4s v0`.
VECTOR = r"\bq\d|\.(16b|8h|4s|2d)\b"
SCALAR_FLOAT = r"^f(?!mov)\w+\t(\w+, )?[hsd]\d|^[su]cvtf\t[hsd]\d"
SPILL = r"\b[qdsh]\d.*(Spill|Reload)"


def assembly(source, target, *more):
    system, processor = TARGETS[target]
    flags = (*(flag for flag in toolchain.FLAGS if not flag.endswith("=native")), processor)
    compiler = toolchain.zig_clang(toolchain.find_zig(), flags, Target(system, "aarch64"))
    return compiler.translate(source, "-S", *more).text


def inner_loops(text):
    """The instructions of each loop that has none inside it, found from Clang's comments."""
    blocks = re.split(r"(?m)^(?=\.?LBB|(?://|;) %bb|\w+:)", text)
    loops = {
        re.match(r"\.?L(\w+)", block)[1]: block for block in blocks if "Inner Loop Header" in block
    }
    for block in blocks:
        if (within := re.search(r"in Loop: Header=(\w+)", block)) and within[1] in loops:
            loops[within[1]] += block
    return [re.findall(r"(?m)^\t([a-z].*)", body) for body in loops.values()]


def count(pattern, loop):
    return sum(bool(re.search(pattern, instruction)) for instruction in loop)


def vector_loops(text):
    """The inner loops that work on whole registers, and compute no float by itself."""
    loops = inner_loops(text)
    return [loop for loop in loops if count(VECTOR, loop) and not count(SCALAR_FLOAT, loop)]


def launch_of(op, *args, **kwargs):
    with ok.kernel_library("optimized"):
        launches = ok.explain(op, *args, **kwargs).schedule.launches
    others = [launch for launch in launches if not launch.name.startswith("copy<")]
    return (others or launches)[-1]


def scalar_rows(launches, target, *flags):
    """The names of the generated rows that have no vector loop. One compile makes them all."""
    rows = [
        f"namespace n{k} {{ {launch.source.replace('void row(', f'void row{k}(')} }}"
        for k, launch in enumerate(launches.values())
    ]
    text = assembly(codegen.headers() + "\n".join(rows), target, *flags)
    bodies = re.split(r"(?m)^_?row\d+:", text)[1:]
    return [name for name, body in zip(launches, bodies, strict=True) if not vector_loops(body)]


UNARY = "exp log sqrt sin tanh sigmoid erf gelu atan relu floor"
BINARY = "add mul div pow atan2 maximum remainder lt"


@pytest.mark.parametrize("target", TARGETS)
def test_pointwise_operators(target):
    x = ok.empty(1000)
    launches = {name: launch_of(getattr(aten, name), x) for name in UNARY.split()}
    launches |= {name: launch_of(getattr(aten, name), x, x) for name in BINARY.split()}
    for dtype in ("float16", "bfloat16", "float64"):
        launches[f"exp of {dtype}"] = launch_of(aten.exp, ok.empty(1000, dtype))
    assert scalar_rows(launches, target) == []


def casts(sources):
    rows = {source: ok.empty((8, 1001), source)[:, 1:] for source in sources}  # so, by a loop
    pairs = [(a, b) for a in sources for b in dtypes.NUMBERS if a != b]
    return {f"{a} to {b}": launch_of(aten._to_copy, rows[a], dtype=b) for a, b in pairs}


@pytest.mark.parametrize("target", TARGETS)
def test_casts_of_floats(target):
    assert scalar_rows(casts(dtypes.FLOATS), target) == []


def test_scalar_code_is_told_from_vector_code():
    launches = {"exp": launch_of(aten.exp, ok.empty(1000)), **casts([dtypes.float32])}
    assert scalar_rows(launches, "armv8", "-O0") == list(launches)


IMAGE, ROWS, BATCH = ok.empty((1, 8, 64, 64)), ok.empty((64, 1000)), ok.empty((64, 32, 32))
LAST, DEEP = (ok.empty((1, 64, 64, channels)).permute(0, 3, 1, 2) for channels in (8, 16))
FILTERS, FACTORS = (ok.empty((1, 1, size, size, 16, 16)) for size in (3, 4))
BYTES = ok.empty((64, 1000), "uint8")
WINDOW = (None, [1, 1], [0, 0], [1, 1], False, [0, 0])
# A call, and the instructions that some vector loop of its kernel must have, with their numbers.
KERNELS = {
    "sum": ((aten.sum, ROWS, [1]), [{"fadd": 8}, {"fadd": 14, "fcvtl": 4}]),
    "argmax": ((aten.argmax, ROWS, 1), [{"fcmgt": 8}, {"fcmeq": 2, "addv|umaxv": 1}]),
    "var": ((aten.var, ROWS, [1]), [{"fadd": 8, "fmul": 8}]),
    "softmax": ((aten._softmax, ROWS, 1, False), [{"fmla": 40}, {"fcmgt": 8}, {"fmul": 2}]),
    "layer norm": (
        (aten.native_layer_norm, ROWS, [1000], None, None, 1e-5),
        [{"fsub": 8, "fmul": 8}, {"fsub": 4, "fmul": 4, "fadd": 2}],
    ),
    "transpose": (
        (aten.copy, ok.empty((1000, 64)), ROWS.t()),
        [{"zip": 16}, {"st3": 1}, {"st4": 1}],
    ),
    "cast": (
        (aten.copy, ok.empty(ROWS.shape, "int32"), ROWS),
        [{"fcvtzs": 1}, {"fcvtn": 1}, {"fcvtl": 2}],
    ),
    "max pool": ((aten.max_pool2d_with_indices, IMAGE, [2, 2]), [{"fcmgt": 4}]),
    "average pool": ((aten.avg_pool2d, IMAGE, [2, 2]), [{"fadd": 8}]),
    "convolution": (
        (aten.convolution, LAST, ok.empty((8, 8, 3, 3)), *WINDOW, 1),
        [{"fmla": 20}],
    ),
    "depthwise": ((aten.convolution, LAST, ok.empty((8, 1, 3, 3)), *WINDOW, 8), [{"fmla": 20}]),
    "planar": ((aten.convolution, IMAGE, ok.empty((5, 8, 3, 3)), *WINDOW, 1), [{"fmla": 20}]),
    "winograd": (
        (
            ok.ops.fused.convolution,
            DEEP,
            FILTERS,
            None,
            None,
            8,
            *WINDOW[1:],
            1,
            "none",
            0,
            0,
            FACTORS,
        ),
        [{"fmla": 20}],
    ),
    "8-bit weights": (
        (ok.ops.fused.linear_nbits, ROWS, ok.empty((1, 16, 17, 16), "int32"), 8, 64, 16),
        [{"fmla": 16, "[su]cvtf": 16}, {"fmul": 16, "[su]cvtf": 16}, {"fmla": 20}],
    ),
    "bytes": (
        (ok.ops.fused.linear_integers, BYTES, None, ok.empty((1, 252, 16), "int32"), 16),
        [{"sdot|sadalp": 20}],
    ),
    "bmm": ((aten.bmm, BATCH, BATCH), [{"fmla": 16}, {"zip": 16}]),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_has_vector_loops_that_stay_in_registers(name, target):
    call, wanted = KERNELS[name]
    kernel = launch_of(*call).kernel
    loops = vector_loops(assembly(program.whole_text(kernel.source, kernel.name), target))
    for least in wanted:
        found = [
            loop
            for loop in loops
            if all(count(f"^(?={word}).*({VECTOR})", loop) >= n for word, n in least.items())
        ]
        assert found, f"no loop has {least}"
        assert not any(count(SPILL, loop) for loop in found), f"a loop with {least} spills"
