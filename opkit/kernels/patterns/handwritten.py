"""The optimized kernel of a general definition: when it is chosen, and where it may write."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.errors import ArgumentError
from opkit.core.tensor import MOST_AXES, Tensor, host_array
from opkit.dispatch.binding import Stack, tensors_in
from opkit.kernels import libraries
from opkit.kernels.patterns.by_name import ByName
from opkit.kernels.patterns.definition import Plan, described
from opkit.kernels.patterns.ordering import is_laid_out_as
from opkit.kernels.patterns.outputs import Destination
from opkit.kernels.patterns.shortcuts import Fitted

_MOST_FITS = 32  # for each plan: one for each descriptor that `strided_out` has had


def library(fit: ByName, plan: Plan, args: Stack) -> tuple[str, str]:
    """The library that would run, and why."""
    read = _read(fit, args)
    sizes: list[Any] = [d.numel for d in (*plan.results, *(each.descriptor for each in read))]
    if plan.open_axes or "arrays" in plan.notes:
        return "portable", "the result's shape depends on data"
    if any(each.storage.device is not CPU for each in read):
        return "portable", "data goes from one device to another by way of the host"
    if any(each.ndim > MOST_AXES for each in read):  # it words the error
        return "portable", f"an input has over {MOST_AXES} axes"
    choice = libraries.choose(max(sizes))
    if choice[0] == "optimized" and (0 in sizes or not fitted(fit, plan, args, plan.results)):
        return "portable", "the optimized kernel does not take these arguments"
    return choice


def fitted(fit: ByName, plan: Plan, args: Stack, outs: Sequence[TensorDescriptor]) -> Fitted | None:
    """The kernel for results that are described by `outs`, if it can write such."""
    pairs = list(zip(outs, plan.results, strict=True))
    if any(out.dtype != result.dtype for out, result in pairs):
        return None
    if all(is_laid_out_as(*pair) for pair in pairs):
        outs = plan.results
    elif "strided_out" not in fit.places:
        return None
    fits: dict[Any, Fitted | None] = plan.notes.setdefault("fits", {})
    found = fits.get(key := tuple(outs), False)
    if found is False:
        if len(fits) >= _MOST_FITS:
            fits.clear()
        found = fits[key] = _fit(fit, args, key)
    return found  # type: ignore[return-value]


def _fit(fit: ByName, args: Stack, outs: tuple[TensorDescriptor, ...]) -> Fitted | None:
    fill = fit([*described(args), *[outs[0] if len(outs) == 1 else outs] * 2])
    if fill is None:
        return None
    if not callable(fill):
        raise ArgumentError(f"'optimized' must return a function or None, found {fill!r}.")
    places: list[int] = []
    for place in fit.places.values():
        if place >= len(args):
            places += range(len(args), len(args) + len(outs))
        elif tensors_in(args[place]):
            places.append(place)
    return Fitted("optimized", fill, tuple(places))


def run(fit: ByName, plan: Plan, args: Stack, to: Destination) -> Sequence[Tensor]:
    """Fill the caller's tensors directly if the kernel can, or else by way of new ones.

    One that needs resizing is never written directly, since the kernel may yet refuse the call.
    """
    kernel = fitted(fit, plan, args, to.descriptors)
    if to.outs and (to.resizes or not kernel or _meet(to.outs, _read(fit, args))):
        results = run(fit, plan, args, Destination(plan.results))
        return to.store([host_array(result) for result in results], CPU)
    assert kernel is not None
    results = to.tensors(CPU)
    kernel.fill(*kernel.operands(args, results))
    return results


def _read(fit: ByName, args: Stack) -> list[Tensor]:
    return tensors_in([args[place] for place in fit.places.values() if place < len(args)])


def _meet(outs: Sequence[Tensor], read: Sequence[Tensor]) -> bool:
    return any(np.may_share_memory(host_array(a), host_array(b)) for a in outs for b in read)
