"""The simulated card decides what compiles on "sim", as the architecture does for NVRTC."""

import pytest
from optional_packages import oracle

import opkit as ok
from opkit.backends.cuda import nvrtc
from opkit.backends.cuda.cards import CARDS

pytestmark = pytest.mark.slow

HEADERS = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
PARAMETERS = "int* n, nv_bfloat16* b, nv_bfloat162* p, half* h, float2* v"

EVERYWHERE = """
    *b = b[1] * b[2] + hexp(b[3]) / __hmax_nan(b[4], b[5]); *p = __hmul2_sat(p[1], h2sqrt(p[2]));
    atomicAdd(b, b[1]); atomicAdd(p, p[1]); atomicAdd(h, __hfma_relu(h[1], h[2], h[3]));
    *b = __shfl_down_sync(~0u, __ldg(b), 1); *n = __match_any_sync(~0u, __dp4a(n[1], n[2], 0));
    __nanosleep(1);"""
SINCE_80 = [
    "*n = __reduce_add_sync(~0u, *n);",
    "*n = __reduce_xor_sync(~0u, unsigned(*n));",
    "*b = __hfma(b[1], b[2], b[3]);",
    "*p = __hfma2_relu(p[1], p[2], p[3]);",
]


def source_of(body):
    return f"{HEADERS}__global__ void k({PARAMETERS}) {{\n{body}\n}}"


@pytest.fixture(autouse=True)
def restore_the_card():
    before = ok.cuda.get_simulated_card()
    yield
    ok.cuda.set_simulated_card(before)


def on_sim(source, architecture):
    ok.cuda.set_simulated_card(f"sm_{architecture}")
    ok.cuda.Kernel(source, "k").launch(0, 0, *[None] * 5)


@pytest.fixture(params=["sim", "nvrtc"])
def compile_for(request):
    if request.param == "sim":
        return on_sim
    oracle("cuda"), oracle("cuda.pathfinder")
    return lambda source, architecture: nvrtc.compile_kernel(source, "k", architecture)


@pytest.mark.parametrize("card", CARDS, ids=str)
def test_what_each_card_has(compile_for, card):
    body = f'static_assert(__CUDA_ARCH__ == {card.architecture}0, "");{EVERYWHERE}'
    compile_for(source_of(body + "".join(SINCE_80) * (card.name != "T4")), card.architecture)


@pytest.mark.parametrize("statement", SINCE_80)
def test_what_a_t4_lacks(compile_for, statement):
    with pytest.raises(ok.CompileError, match="line 4"):
        compile_for(source_of(statement), 75)


def test_vector_atomics_begin_at_sm_90(compile_for):
    source = source_of("atomicAdd(v, v[1]);")
    with pytest.raises(ok.CompileError, match="line 4"):
        compile_for(source, 89)
    if compile_for is on_sim:
        with pytest.raises(ok.UnsupportedError, match="float2 or a float4, found at line 4"):
            compile_for(source, 90)
    else:
        compile_for(source, 90)


def test_a_kernel_may_define_what_its_card_lacks(compile_for):
    own = "#if __CUDA_ARCH__ < 800\nint __reduce_add_sync(unsigned, int n) { return n; }\n#endif\n"
    compile_for(own + source_of(SINCE_80[0]), 75)


def test_the_error_blames_the_card_only_when_it_is_the_cause():
    with pytest.raises(ok.CompileError, match=r"needs sm_80 or later.* T4 \(sm_75\)"):
        on_sim(source_of(f"{SINCE_80[0]}\n*n = misspelt;"), 75)
    with pytest.raises(ok.CompileError, match="misspelt") as caught:
        on_sim(source_of(f"*n = misspelt;\n{SINCE_80[0]}"), 75)
    assert "card" not in str(caught.value)


def test_a_kernel_follows_a_change_of_card():
    kernel = ok.cuda.Kernel("__global__ void k(int* n) { *n = __CUDA_ARCH__; }", "k")
    n = ok.tensor([0], "int32", "sim")
    for name, expected in [("A100", 800), ("T4", 750), ("sm_80", 800)]:
        ok.cuda.set_simulated_card(name)
        kernel.launch(1, 1, n)
        assert n.item() == expected


@pytest.mark.parametrize("name", ["sm_70", "GTX 1080", 75, None, ["T4"]])
def test_an_unknown_card_is_refused_and_changes_nothing(name):
    with pytest.raises(ok.InvalidValueError, match=r"no card(.|\n)*T4 \(sm_75\)"):
        ok.cuda.set_simulated_card(name)
    assert ok.cuda.get_simulated_card().name == "A100"
