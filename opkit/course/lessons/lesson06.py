"""Layers and fallbacks."""

from contextlib import suppress
from typing import Any

import numpy as np

import opkit as ok
from opkit.core.keys import AUTOCAST_KEYS, tensor_keys
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise
from opkit.course.lessons.layers import as_layer
from opkit.dispatch.operator import winner


def _library() -> ok.Library:
    return ok.Library("exercise", "lesson 06")


def _check_zero_nans(attempt: Attempt) -> None:
    ran: list[str] = []

    def combine(*stack: Any) -> Any:
        ran.append("CPU")
        parts = [value.numpy() if isinstance(value, ok.Tensor) else value for value in stack]
        return ok.tensor(np.asarray(sum(parts)))

    def select(op: ok.Operator, keys: ok.KeySet, stack: list[object]) -> object:
        ran.append("BackendSelect")
        return op.redispatch(keys.below("BackendSelect"), stack)

    for kinds in (["Tensor"], ["Tensor", "Tensor"], ["float", "Tensor"]):
        data = attempt.rng.normal(size=(len(kinds), 4))
        data[:, 1], data[-1, 2] = np.nan, np.inf
        args: list[Any] = [
            ok.tensor(data[i]) if kind == "Tensor" else 0.5 for i, kind in enumerate(kinds)
        ]
        clean = np.where(np.isnan(data), 0, data)
        wanted = sum(clean[i] if kind == "Tensor" else 0.5 for i, kind in enumerate(kinds))
        ran.clear()
        with _library() as lib:
            arguments = ", ".join(f"{kind} x{i}" for i, kind in enumerate(kinds))
            op = lib.define(f"total({arguments}) -> Tensor")
            lib.impl("total", combine, "CPU")
            lib.impl("total", select, "BackendSelect", boxed=True)
            lib.impl("total", as_layer(attempt), "Python", boxed=True)
            attempt.case = f"a call of {op.schema}"
            with ok.include_keys("Python"):
                found = op(*args)
        note = "Each NaN of each input counts as 0. Every other value stays, an infinity too."
        attempt.expect(found, ok.tensor(wanted), note=note)
        attempt.expect(ran, ["BackendSelect", "CPU"], "what ran below it", note="Skip no key.")
        attempt.require(np.isnan(args[-1].numpy()[1]), "it changed the caller's tensor.")


@exercise(
    "A layer of your own",
    _check_zero_nans,
    hints=[
        "Build a new stack: a cleaned copy of each tensor, and every other value as it is.",
        "Return op.redispatch(keys.below('Python'), new_stack). np.where and np.isnan can clean.",
    ],
)
def zero_nans(op: ok.Operator, keys: ok.KeySet, stack: list[object]) -> object:
    def cleaned(x: ok.Tensor) -> ok.Tensor:
        return ok.tensor(np.where(np.isnan(x.numpy()), 0, x.numpy()))

    stack = [cleaned(value) if isinstance(value, ok.Tensor) else value for value in stack]
    return op.redispatch(keys.below("Python"), stack)


def _check_first_key(attempt: Attempt) -> None:
    """The dispatcher's own choice is the measure."""
    cases: list[tuple[list[str], list[str], list[str], str]] = [
        (["CPU"], [], [], "Every tensor brings its Autograd key, and that ranks highest."),
        (["CPU", "CUDA"], [], [], "Of several backends, the highest names the key."),
        (["Meta", "CPU"], [], [], "Of several backends, the highest names the key."),
        (["CPU"], ["Autograd"], [], "The thread brings ADInplaceOrView and BackendSelect."),
        ([], [], [], "With no tensor, there are still the thread's keys."),
        ([], [], ["ADInplaceOrView", "BackendSelect"], "With no key left, it is 'Undefined'."),
    ]
    layers = ["Autograd", "ADInplaceOrView", "BackendSelect"]
    for _ in range(40):
        backends = attempt.rng.choice(["CPU", "CUDA", "Meta"], attempt.rng.integers(4)).tolist()
        masks = [[key for key in layers if attempt.rng.random() < 0.5] for _ in range(2)]
        cases.append((backends, masks[0], masks[1], "A key is out if it is in either list."))
    for backends, excluded, skipped, note in cases:
        with _library() as lib:
            op = lib.define("probe(Tensor[] xs) -> ()")
            for key in layers:
                lib.impl("probe", ok.fallthrough if key in skipped else print, key)
            bits = int(ok.KeySet.of("ADInplaceOrView", "BackendSelect"))
            for backend in backends:
                bits |= tensor_keys(backend)
            keys = ok.KeySet(bits & ~ok.KeySet.of(*AUTOCAST_KEYS))
            wanted = winner(op.table(), ok.KeySet(keys & ~ok.KeySet.of(*excluded))).key
        note += f"\nBefore any is masked, the call's keys are {keys}."
        attempt.expect(attempt.call(backends, excluded, skipped), wanted, note=note)


@exercise(
    "Predict the key",
    _check_first_key,
    hints=[
        "Make a KeySet of the call's keys, and return the first in it that neither list masks.",
        "A tensor brings its backend and that backend's Autograd key. The thread brings the other "
        "two, with or without a tensor. If no key is left, the call lands on 'Undefined'.",
    ],
)
def first_key(backends: list[str], excluded: list[str], fallthroughs: list[str]) -> str:
    from_tensors = [prefix + backend for backend in backends for prefix in ("", "Autograd")]
    keys = ok.KeySet.of(*from_tensors, "ADInplaceOrView", "BackendSelect")
    masked = (*excluded, *fallthroughs)
    return next((key for key in keys if not key.startswith(masked)), "Undefined")


def _check_mend_join(attempt: Attempt) -> None:
    ran: list[str] = []

    def on_cpu(parts: list[ok.Tensor]) -> ok.Tensor:
        attempt.require(
            all(part.device == "cpu" for part in parts),
            "it reached the CPU kernel. A list of tensors must go on to the keys they bring, "
            "and a catch-all would take over every backend that has no kernel.",
        )
        ran.append("CPU")
        return ok.tensor([item for part in parts for item in part.tolist()], "float32")

    def on_meta(parts: list[ok.Tensor]) -> ok.Tensor:
        ran.append("Meta")
        return ok.empty((sum(part.shape[0] for part in parts),), "float32", "meta")

    x = ok.tensor(attempt.rng.normal(size=3), "float32")
    with _library() as lib:
        op = lib.define("join(Tensor[] parts) -> Tensor")
        lib.impl("join", on_cpu, "CPU")
        lib.impl("join", on_meta, "Meta")
        attempt.call(lib)
        for case, parts, key in [
            ("join([])", [], "CPU"),
            ("join([x, x])", [x, x], "CPU"),
            ("join([x on meta])", [x.to("meta")], "Meta"),
        ]:
            attempt.case = case
            wanted = (on_cpu if key == "CPU" else on_meta)(parts)
            ran.clear()
            found = op(parts)
            note = "Pass the call on to the kernel that is there, and do not do its work."
            attempt.expect(ran, [key], "the list of existing kernels that ran", note=note)
            attempt.expect(found, wanted)
        lib.device("other")
        attempt.case = "join([x on a device that has no kernel])"
        parts = [x.to("other")]
        with suppress(ok.OpkitError, RuntimeError, TypeError, ValueError):  # any refusal will do
            with suppress(RecursionError):  # a catch-all that redispatches meets itself
                op(parts)
            attempt.fail("it should still be refused. A catch-all fills every backend's row.")


@exercise(
    "The empty list",
    _check_mend_join,
    hints=[
        "An empty list brings no key, but every call has BackendSelect. Put a boxed kernel there.",
        "That kernel now gets every call. Choose the CPU only if the list is empty, and otherwise "
        "redispatch to keys.below('BackendSelect').",
    ],
)
def mend_join(lib: ok.Library) -> None:
    def select(op: ok.Operator, keys: ok.KeySet, stack: list[object]) -> object:
        return op.redispatch(
            keys.below("BackendSelect") if stack[0] else ok.KeySet.of("CPU"), stack
        )

    lib.impl("join", select, "BackendSelect", boxed=True)
