"""A block has over 48 KiB of shared memory only if its kernel opts in, and the card has it."""

import subprocess
import sys
from pathlib import Path

import pytest
from optional_packages import oracle

import opkit as ok

SOURCE = """__global__ void ends(int* x, int n) {
  __shared__ int first[256];
  extern __shared__ int rest[];
  first[0] = 1, rest[n - 1] = 2;
  *x = first[0] + rest[n - 1];
}"""


def ends(size, opted, device="sim"):
    x = ok.tensor([0], "int32", device)
    kernel = ok.cuda.Kernel(SOURCE, "ends", max_dynamic_shared_bytes=opted)
    kernel.launch(1, 1, x, size // 4, shared_bytes=size)
    return x.item()


def test_every_card_gives_64_kib(cuda_device):
    assert ends(63 * 1024, 63 * 1024, cuda_device) == 3


@pytest.mark.parametrize(
    ("size", "opted", "words"),
    [
        (48 * 1024, None, "can give 166912, to a kernel that opts in"),
        (4, 162 * 1024 + 1, "from 0 to 166912 bytes .* 1024 in __shared__"),
        (4, -1, "max_dynamic_shared_bytes=-1"),
        (4, 1.5, "must be an int"),
        (12, 8, "from 0 to max_dynamic_shared_bytes=8, found 12"),
    ],
)
def test_refusals(size, opted, words):
    with pytest.raises(ok.OpkitError, match=words):
        ends(size, opted)


def test_the_limit_is_the_simulated_cards():
    assert ends(162 * 1024, 162 * 1024) == 3
    ok.cuda.set_simulated_card("T4")
    try:
        with pytest.raises(ok.InvalidValueError, match="from 0 to 65536"):
            ends(4, 64 * 1024)
    finally:
        ok.cuda.set_simulated_card("A100")


def test_cupy_is_asked_for_it():
    oracle("cuda"), oracle("cuda.pathfinder")
    stub = Path(__file__).parents[2] / "support" / "stub_gpu"
    script = f"""import sys; sys.path.insert(0, {str(stub)!r})
import opkit as ok
x = ok.tensor([0], "int32", "cuda")
kernel = ok.cuda.Kernel({SOURCE!r}, "ends", max_dynamic_shared_bytes=60_000)
kernel.launch(1, 1, x, 15_000, shared_bytes=60_000)
assert x.item() == 3"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
