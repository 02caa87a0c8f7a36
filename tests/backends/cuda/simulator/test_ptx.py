"""Inline PTX: the layouts of the PTX manual, checked addresses, and refusals with their causes."""

import numpy as np
import pytest
from cuda_cases import Cases

import opkit as ok
from opkit.backends.cuda.cards import CARDS
from opkit.backends.cuda.simulator import compiler

START = """__shared__ __align__(16) unsigned s[128], after[128];
unsigned i = threadIdx.x, at = __cvta_generic_to_shared(s), r[4];
const unsigned* in = (const unsigned*)x + 12 * i;
unsigned* out = (unsigned*)y + 4 * i;
after[i] = 0;"""
FILL = "for (int j = i; j < 128; j += 32) s[j] = ((const unsigned*)x)[j]; __syncwarp();"
OUT = "for (int j = 0; j < 4; j++) out[j] = r[j];"
FOUR = '"=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])'
COPY = (
    'asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], %2;"'
    ' :: "r"(at + 16 * i), "l"(in), "n"(16));'
)
WAIT = 'asm volatile("cp.async.commit_group;\\n" "cp.async.wait_group %0;" :: "n"(0));'
READ = f'asm volatile("ld.shared.v4.b32 {{%0, %1, %2, %3}}, [%4];" : {FOUR} : "r"(at + 16 * i));'


def ldmatrix(address, how=""):
    return (
        f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{how}.shared.b16 {{%0, %1, %2, %3}}, [%4];"'
        f' : {FOUR} : "r"({address}));'
    )


X = np.random.default_rng(0).integers(1, 2**31, (32, 12)).astype("uint32")
LANE = np.arange(32)
MATRICES = X.ravel()[:128].view("uint16").reshape(4, 8, 8)


def in_lanes(matrices):
    """Lane 4 * row + pair holds that pair of that row of each matrix."""
    return np.ascontiguousarray(matrices).view("uint32").reshape(4, 32).T


RESULTS = {
    f"""asm("mov.u32 %0, %%laneid; mov.u32 %1, %%ntid.x; mov.u32 %2, %%lanemask_lt; // why\\n"
    "mov.u32 %3, %%warpid;" : {FOUR}); asm volatile("" : "+r"(r[0]) :: "memory"); {OUT}""": (
        np.stack([LANE, LANE * 0 + 32, 2**LANE - 1, LANE * 0], 1)
    ),
    f"{COPY} {WAIT} {READ} {OUT}": X[:, :4],
    f"""asm("{{ .reg .u64 wide; cvta.to.shared.u64 wide, %1; cvt.u32.u64 %0, wide; }}"
    : "=r"(at) : "l"(s));
    asm volatile("cp.async.ca.shared.global [%0 + 16], [%1], 16, %2; cp.async.wait_all;"
    :: "r"(at + 16 * i - 16), "l"(i % 5 ? in : nullptr), "r"(i % 5 * 4)); {READ} {OUT}""": (
        X[:, :4] * (np.arange(4) < LANE[:, None] % 5)
    ),
    f"""asm volatile("st.shared.v4.b32 [%0], {{%1, %1, %1, %1}};" :: "r"(at + 16 * i), "r"(7));
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, %2, 0;"
    "@p cp.async.cg.shared.global [%0], [%1], 16; }}" :: "r"(at + 16 * i), "l"(in), "r"(i % 2));
    {WAIT} {READ} {OUT}""": np.where(LANE[:, None] % 2, X[:, :4], 7),
    """float v = 0; asm("{ .reg .pred p; setp.lt.s32 p, %2, 9; @p ld.global.nc.f32 %0, [%1]; }"
    : "+f"(v) : "l"(i < 9 ? in : nullptr), "r"(i));
    for (int j = 0; j < 4; j++) out[j] = __float_as_uint(v);""": (
        (X[:, :1] * (LANE[:, None] < 9)).repeat(4, 1)
    ),
    f"{FILL} {ldmatrix('at + 16 * i')} {OUT}": in_lanes(MATRICES),
    f"{FILL} {ldmatrix('at + 16 * i', '.trans')} {OUT}": in_lanes(MATRICES.transpose(0, 2, 1)),
    f"{FILL} {ldmatrix('(at + 16 * i) ^ 128')} {OUT}": in_lanes(MATRICES[[1, 0, 3, 2]]),
}
FAULTS = {
    f"{COPY} {READ} {OUT}": ("race", "before the wait"),
    f"{COPY} __syncthreads(); {ldmatrix('at + 16 * i')}": ("race", "before the wait"),
    f"{FILL} {ldmatrix('at + 16 * i + 16')}": ("out-of-bounds", r"thread 31 .* s\[128\]"),
    f"{FILL} {ldmatrix('at + 8 * i')}": ("misaligned", r"s\[2\]"),
    f"{FILL} {ldmatrix('unsigned(size_t(s))')}": ("out-of-bounds", "__cvta_generic_to_shared"),
    f"{FILL} if (i < 8) {ldmatrix('at')}": ("divergence", "matrix operation"),
    """unsigned c; asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16"
    " {%0, %1}, {%2, %2}, {%2}, {%3, %3};" : "=r"(r[0]), "=r"(r[1]) : "r"(i), "r"(c));""": (
        "uninitialised",
        "reads c",
    ),
}

# From the PTX manual: the row and the column of a lane's element i, where g is lane / 4 and t is
# lane % 4. For a shape and the bytes of an element, those of A and then those of B.
LAYOUTS = {
    ("m16n8k8", 2): (
        lambda g, t, i: (g + 8 * (i >= 2), 2 * t + i % 2),
        lambda g, t, i: (2 * t + i, g),
    ),
    ("m16n8k16", 2): (
        lambda g, t, i: (g + 8 * (i in (2, 3, 6, 7)), 2 * t + i % 2 + 8 * (i >= 4)),
        lambda g, t, i: (2 * t + i % 2 + 8 * (i >= 2), g),
    ),
    ("m16n8k8", 4): (
        lambda g, t, i: (g + 8 * (i in (1, 3)), t + 4 * (i >= 2)),
        lambda g, t, i: (t + 4 * i, g),
    ),
    ("m16n8k32", 1): (
        lambda g, t, i: (g + 8 * (4 <= i < 8 or i >= 12), 4 * t + i % 4 + 16 * (i >= 8)),
        lambda g, t, i: (4 * t + i % 4 + 16 * (i >= 4), g),
    ),
}
SUMS = LAYOUTS["m16n8k8", 2][0]
BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "f32": 4, "s8": 1, "s32": 4}


def mma(shape, factor, total):
    """A is in a lane's first four words, B in the next four and C in the last four."""
    k, numbers = int(shape.partition("k")[2]), iter(range(99))
    counts = BYTES[total], k * BYTES[factor] // 8, k * BYTES[factor] // 16, BYTES[total]
    vectors = ", ".join(
        "{" + ", ".join(f"%{next(numbers)}" for _ in range(n)) + "}" for n in counts
    )
    letter, kind = ("f", "float") if total == "f32" else ("r", "unsigned")
    outputs = [f'"={letter}"((({kind}*)out)[{j}])' for j in range(counts[0])]
    inputs = [f'"r"(in[{4 * at + j}])' for at in (0, 1) for j in range(counts[at + 1])]
    inputs += [f'"{letter}"(((const {kind}*)in)[{8 + j}])' for j in range(counts[3])]
    opcode = f"mma.sync.aligned.{shape}.row.col.{total}.{factor}.{factor}.{total}"
    return f'asm("{opcode} {vectors};" : {", ".join(outputs)} : {", ".join(inputs)});'


PRODUCTS = [
    ("m16n8k8", "f16", "f16"),
    ("m16n8k16", "f16", "f32"),
    ("m16n8k16", "bf16", "f32"),
    ("m16n8k8", "tf32", "f32"),
    ("m16n8k32", "s8", "s32"),
]
CASES = Cases(
    "", "const void* x, void* y", START, [*RESULTS, *FAULTS, *(mma(*each) for each in PRODUCTS)]
)


def run(body, x=X):
    y = ok.tensor(np.zeros((32, 4), "int32"), device="sim")
    CASES.launch(body, 1, 32, ok.tensor(x.view("int32"), device="sim"), y)
    return np.array(y.tolist(), "int32").view("uint32")


@pytest.mark.parametrize("body", RESULTS, ids=CASES.name)
def test_results(body):
    assert run(body).tolist() == RESULTS[body].tolist()


@pytest.mark.parametrize("body", FAULTS, ids=CASES.name)
def test_faults(body):
    with pytest.raises(ok.cuda.KernelFault, match=FAULTS[body][1]) as caught:
        run(body)
    assert (caught.value.kind, caught.value.line) == (FAULTS[body][0], CASES.line(body))


def registers(matrix, layout, kind):
    """Four words for each lane, of which the last may be unused."""
    values = np.array(
        [[matrix[layout(n // 4, n % 4, i)] for i in range(matrix.size // 32)] for n in range(32)]
    )
    if kind == "bf16":
        values = (values.astype("float32").view("uint32") >> 16).astype("uint16")
    else:
        values = values.astype(f"{'int' if kind[0] == 's' else 'float'}{8 * BYTES[kind]}")
    words = values.view("uint32")
    return np.pad(words, ((0, 0), (0, 4 - words.shape[1])))


@pytest.mark.parametrize(("shape", "factor", "total"), PRODUCTS)
def test_products(shape, factor, total):
    k, random = int(shape.partition("k")[2]), np.random.default_rng(1)
    a, b, c = (random.integers(-8, 8, size) for size in ((16, k), (k, 8), (16, 8)))
    of_a, of_b = LAYOUTS[shape, BYTES[factor]]
    x = [registers(a, of_a, factor), registers(b, of_b, factor), registers(c, SUMS, total)]
    result = run(mma(shape, factor, total), np.hstack(x))
    assert result.tolist() == registers(a @ b + c, SUMS, total).tolist()


def test_nvidias_compiler_takes_the_same_source():
    CASES.compile_with_nvrtc()


@pytest.mark.parametrize(
    ("statement", "error", "words"),
    [
        ('asm("mov.u32 %0, %%smid;" : "=r"(*y));', ok.UnsupportedError, "mov.u32 of %smid"),
        ('asm("wgmma.fence.sync.aligned;");', ok.UnsupportedError, "`wgmma.fence.sync.aligned`"),
        ('asm("cp.async.wait_all;");', ok.CompileError, r"(?s)line 2.*needs sm_80.* T4"),
        (
            'asm("ldmatrix.sync.aligned.m8n8.x2.b16 {%0}, [%1];" : "=r"(*y) : "l"(y));',
            ok.CompileError,
            "line 2: .* needs 2 registers where it has 1",
        ),
    ],
)
def test_refusals(statement, error, words):
    with pytest.raises(error, match=words):
        compiler.host_ir(f"__global__ void k(int* y) {{\n{statement} }}", "k", CARDS[0])
