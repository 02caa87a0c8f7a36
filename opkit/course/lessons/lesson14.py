"""CPU: a matrix product, from three loops to the roof."""

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise

_WIDTH, _UNTOUCHED = 16, -77.0


def _check_best_tile(attempt: Attempt) -> None:
    for registers in (16, 32, 3, 8, 11, 24, 64):
        tile = attempt.call(registers)
        is_pair = isinstance(tile, tuple | list) and len(tile) == 2
        attempt.require(
            is_pair and all(isinstance(n, int | np.integer) and n > 0 for n in tile),
            f"it should return (rows, vectors), two ints above 0, but returns {tile!r}.",
        )
        rows, vectors = tile
        needed = rows * vectors + vectors + 1
        attempt.require(
            needed <= registers,
            f"a tile of {rows} by {vectors} needs {needed} registers.\n"
            "Besides the sums, count the vectors of b and the one number of a.",
        )
        best = best_tile(registers)
        found, most = (r * v / (r + v) for r, v in (tile, best))
        attempt.require(
            found >= most,
            f"a tile of {rows} by {vectors} does {found:.2f} multiply-adds for each load, and "
            f"another that fits does {most:.2f}.",
        )


@exercise(
    "The best tile for a processor",
    _check_best_tile,
    hints=[
        "There are few tiles, so list all that fit and take the `max` with a `key`.",
        "A tile fits if rows * vectors + vectors + 1 <= registers. A step loads rows + vectors "
        "times, for rows * vectors multiply-adds.",
    ],
)
def best_tile(registers: int) -> tuple[int, int]:
    sizes = range(1, registers)
    tiles = [(r, v) for r in sizes for v in sizes if r * v + v + 1 <= registers]
    return max(tiles, key=lambda tile: tile[0] * tile[1] / (tile[0] + tile[1]))


def _check_pack(attempt: Attempt) -> None:
    note = "Element [p, i, j] is b[i, p * width + j], or 0 if b has no such column."
    for k, n, width in [(3, 4, 2), (2, 5, 4), (5, 3, 16), (7, 48, 16), (4, 33, 16)]:
        b = ok.tensor(attempt.rng.integers(1, 100, (k, n)), "float32")
        for each in (b, b.t().contiguous().t()):
            attempt.require(
                attempt.compare(each, width, note=note).is_contiguous(),
                "the values are right, but it is a view whose elements lie where they did.\n"
                "Packing must move them: end with .contiguous().",
            )


@exercise(
    "Pack a matrix of any width",
    _check_pack,
    hints=[
        "There are -(-n // width) panels. First give b that many whole panels of columns.",
        "ok.cat([b, ok.zeros((k, missing))], 1) adds the zeros. Then view, permute and copy.",
    ],
)
def pack(b: ok.Tensor, width: int) -> ok.Tensor:
    k, n = b.shape
    padded = ok.cat([b, ok.zeros((k, -n % width))], 1)
    return padded.reshape(k, -1, width).permute(1, 0, 2).contiguous()


def _check_layer(attempt: Attempt) -> None:
    kernel = attempt.call()
    attempt.require(isinstance(kernel, ok.cpu.Kernel), "it should return an ok.cpu.Kernel.")
    note = "Each result is max(sum + bias[column], 0), where the sum is over the whole of k."
    for m, k, n in [(4, 3, 16), (8, 5, 48), (4, 7, 21), (7, 2, 32), (1, 9, 3), (10, 1, 35)]:
        attempt.case = f"your kernel with m = {m}, k = {k} and n = {n}"
        a, b, bias = (
            ok.tensor(attempt.rng.integers(-9, 10, shape), "float32")
            for shape in ((m, k), (k, n), (n,))
        )
        panels, out = pack(b, _WIDTH), ok.tensor(np.full((m, n), _UNTOUCHED), "float32")
        kernel.launch(len(panels), a, panels, bias, out, m, k, n)
        wanted = np.maximum(a.numpy() @ b.numpy() + bias.numpy(), 0)
        attempt.expect(out.numpy(), wanted, "out", note=note, rtol=0)


@exercise(
    "A whole layer, with ragged edges",
    _check_layer,
    hints=[
        "The panels are padded, so their 16 columns can always be read. a, bias and out are not.",
        "Let a row past the end read row m - 1 again: ok::minimum(top + r, m - 1). Then store "
        "only where top + r < m and panel * 16 + j < n.",
    ],
)
def layer() -> ok.cpu.Kernel:
    source = """void layer(ok::Range panels, const float* a, const float* b, const float* bias,
                           float* out, int m, int k, int n) {
        for (int panel = panels.begin; panel < panels.end; ++panel)
            for (int top = 0; top < m; top += 4) {
                float sums[4][16] = {};
                for (int i = 0; i < k; ++i)
                    for (int r = 0; r < 4; ++r) {
                        float x = a[ok::minimum(top + r, m - 1) * k + i];
                        for (int j = 0; j < 16; ++j) sums[r][j] += x * b[(panel * k + i) * 16 + j];
                    }
                for (int r = 0; r < 4 && top + r < m; ++r)
                    for (int j = 0, column = panel * 16; j < 16 && column < n; ++j, ++column)
                        out[(top + r) * n + column] = ok::maximum(sums[r][j] + bias[column], 0.0f);
            }
    }"""
    return ok.cpu.Kernel(source, "layer")
