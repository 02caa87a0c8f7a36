"""Pictures. `draw(x)` gives one that shows as an image in a notebook, and as text elsewhere.

`explore(x)` gives one with controls.
"""

import opkit.graph  # noqa: F401 - before its modules, or two threads' imports could deadlock
from opkit.viz import arena, comparisons, dispatch, gradients, graphs, threads  # noqa: F401 - they extend `draw`
from opkit.viz.dtypes import draw_floats, draw_promotion
from opkit.viz.explorers import Explorer, explore
from opkit.viz.picture import Picture, draw
from opkit.viz.roofline import draw_roofline
from opkit.viz.tensors import draw_layouts

__all__ = [
    "Explorer",
    "Picture",
    "draw",
    "draw_floats",
    "draw_layouts",
    "draw_promotion",
    "draw_roofline",
    "explore",
]
