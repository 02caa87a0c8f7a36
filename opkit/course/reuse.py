"""A picture of how often one block goes back to the same elements of its matrices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from opkit.backends.cuda.profile import Profile
from opkit.core.dtypes import Array
from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.viz import style
from opkit.viz.picture import Picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANEL_INCHES = 2.0


def draw_reuse(profiles: Sequence[Profile], arrays: Sequence[str]) -> Picture:
    """For each profile, the elements of these matrices that block 0 touches, and how often."""
    is_listed = isinstance(profiles, Sequence) and all(isinstance(p, Profile) for p in profiles)
    if not (is_listed and profiles and arrays):
        raise ArgumentError("pass a list of what Kernel.profile returns, and a list of names.")
    counts = [{name: _counts(profile, name) for name in arrays} for profile in profiles]

    def paint(figure: "Figure") -> None:
        figure.set_size_inches(_PANEL_INCHES * len(arrays), _PANEL_INCHES * len(profiles))
        figure.set_layout_engine("constrained")
        panels = figure.subplots(len(profiles), len(arrays), squeeze=False)
        palette = np.array([_rgb(colour) for colour in (style.PANEL, style.BLUE, style.ORANGE)])
        for profile, row, found in zip(profiles, panels, counts, strict=True):
            row[0].set_ylabel(profile.name)
            for panel, name in zip(row, arrays, strict=True):
                panel.imshow(palette[found[name].clip(max=2)], interpolation="nearest")
                panel.set(title=f"{name}: {_how_often(found[name])}", xticks=[], yticks=[])

    lines = (
        f"{profile.name}: " + "; ".join(_in_words(*item) for item in found.items())
        for profile, found in zip(profiles, counts, strict=True)
    )
    return Picture("\n".join(lines), paint)


def _counts(profile: Profile, name: str) -> Array:
    if len(shape := profile.arrays.get(name, ())) != 2:
        raise InvalidValueError(f"{profile.name} touches no matrix {name!r}.")
    if not profile.is_complete:
        raise InvalidValueError(f"{profile.name} made too many accesses. Use smaller matrices.")
    elements = np.array([touch.element for touch in profile.touches(name, block=0)], int)
    return np.bincount(elements, minlength=shape[0] * shape[1]).reshape(shape)


def _in_words(name: str, counts: Array) -> str:
    return f"{np.count_nonzero(counts)} elements of {name}, {_how_often(counts)}"


def _how_often(counts: Array) -> str:
    if not (most := counts.max()):
        return "untouched"
    least = counts[counts > 0].min()
    if least < most:
        return f"{least} to {most} times each"
    return "once each" if most == 1 else f"{most} times each"


def _rgb(colour: str) -> Array:
    return np.frombuffer(bytes.fromhex(colour.removeprefix("#")), np.uint8)
