"""Keys and tables."""

import itertools
from collections.abc import Callable

import opkit as ok
from opkit.core.keys import BACKENDS
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.dispatch.table import EXPLICIT, IMPLICIT


def _library() -> ok.Library:
    return ok.Library("exercise", "lesson 05")


_Kernel = Callable[[ok.Tensor], ok.Tensor]
_REASONS = {  # by the rule that fills the row
    "kernel": "A kernel on that very key beats every alias.",
    "default backend kernel": "On a backend, the explicit alias beats the catch-all.",
    "math kernel": "The catch-all hides no backend's kernel here, and it beats the Autograd alias.",
    "autograd kernel": "No catch-all may have this row, so the Autograd alias fills it.",
    "backend fallback": "Only the fallback is left. The explicit alias never fills an Autograd "
    "row, and a catch-all leaves one where it would hide that backend's kernel or an explicit one.",
    "missing": "Nothing may fill this row, and a backend has no fallback.",
}


def _check_serves(attempt: Attempt) -> None:
    keys = ["CPU", "CUDA", "AutogradCPU", "Autograd", IMPLICIT, EXPLICIT]
    for count in range(len(keys) + 1):
        for registered in itertools.combinations(keys, count):
            with _library() as lib:
                op = lib.define("probe(Tensor x) -> ()")
                for key in registered:
                    lib.impl("probe", print, key)
                table = op.table()
            for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
                found = attempt.call(key, attempt.rng.permutation(registered).tolist())
                attempt.expect(found, table[key].source, note=_REASONS[table[key].rule])


@exercise(
    "Predict the table",
    _check_serves,
    hints=[
        "Try rows(implicit, explicit), rows(implicit, 'Autograd'), and the latter with 'CPU' too.",
        "On AutogradCPU the implicit kernel steps aside for a CPU kernel or an explicit one, but "
        "not for a CUDA kernel, and not for Autograd.",
    ],
)
def serves(key: str, registered: list[str]) -> str | None:
    implicit, explicit = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
    if not key.startswith("Autograd"):
        return next((each for each in (key, explicit, implicit) if each in registered), None)
    would_hide = explicit in registered or key.removeprefix("Autograd") in registered
    candidates = (key, "Autograd") if would_hide else (key, implicit, "Autograd")
    return next((each for each in candidates if each in registered), "fallback")


def _check_place_kernels(attempt: Attempt) -> None:
    def record(x: ok.Tensor) -> ok.Tensor:
        return x

    def fast(x: ok.Tensor) -> ok.Tensor:
        return x

    def general(x: ok.Tensor) -> ok.Tensor:
        return x

    with _library() as lib:
        op = lib.define("blur(Tensor x) -> Tensor")
        attempt.call(lib, record, fast, general)
        table = op.table()
    attempt.case = "the table of blur"
    wanted = {key: fast if key == "CPU" else general for key in (*BACKENDS, "FPGA")}
    wanted |= {f"Autograd{key}": record for key in (*BACKENDS, "Other")}
    for key, kernel in wanted.items():
        entry = table[key]
        if entry.kernel is None or entry.source == "fallback":
            attempt.fail(f"{key} should run {kernel.__name__}. An alias fills many rows at once.")
        attempt.require(
            entry.kernel.function is kernel,
            f"{key} should run {kernel.__name__}, but runs the kernel on {entry.source}.\n"
            + _REASONS[entry.rule],
        )


@exercise(
    "Place three kernels",
    _check_place_kernels,
    hints=[
        "Only an alias can cover a backend that does not exist yet. You need two of the three.",
        "As a catch-all, `general` would take the Autograd rows away from `record`.",
    ],
)
def place_kernels(lib: ok.Library, record: _Kernel, fast: _Kernel, general: _Kernel) -> None:
    lib.impl("blur", record, "Autograd")
    lib.impl("blur", fast, "CPU")
    lib.impl("blur", general, "CompositeExplicitAutograd")


def _check_keep_gradient(attempt: Attempt) -> None:
    ran: list[str] = []
    k = float(attempt.rng.uniform(2, 3))

    def general(x: ok.Tensor) -> ok.Tensor:
        ran.append("general")
        return x * x * k

    def fast(x: ok.Tensor) -> ok.Tensor:
        ran.append("fast")
        return ok.tensor(x.detach().numpy() ** 2 * k)

    with _library() as lib, ok.enable_grad():
        op = lib.define("curve(Tensor x) -> Tensor")
        lib.impl("curve", general)
        lib.impl("curve", fast, "CPU")
        attempt.call(lib, general, fast)
        x = ok.tensor(attempt.rng.normal(size=3))
        for case, given, kernel in [
            ("a CPU tensor that needs no gradient", x, "fast"),
            ("a tensor on meta", x.to("meta"), "general"),
        ]:
            attempt.case, wanted = f"curve of {case}", general(given)
            ran.clear()
            attempt.expect(op(given), wanted)
            attempt.expect(ran, [kernel], "the list of kernels that ran")
        attempt.case, leaf = "curve of a CPU tensor that requires a gradient", x.clone()
        result = op(leaf.requires_grad_())
        attempt.expect(result, general(x))
        try:
            (found,) = ok.grad(result.sum(), leaf)
        except ok.AutogradError:
            attempt.fail("there is no gradient. `general` lends one only from an Autograd key.")
        attempt.expect(found, x * 2 * k, "the gradient")


@exercise(
    "Keep the gradient without a formula",
    _check_keep_gradient,
    hints=[
        "A catch-all has a gradient because of the row that it runs on. Which row has it lost?",
        "Put a kernel on AutogradCPU that looks at x.requires_grad, and calls one of the two.",
    ],
)
def keep_gradient(lib: ok.Library, general: _Kernel, fast: _Kernel) -> None:
    def choose(x: ok.Tensor) -> ok.Tensor:
        return general(x) if x.requires_grad else fast(x)

    lib.impl("curve", choose, "AutogradCPU")
