"""Pictures. `draw(x)` gives one that shows as an image in a notebook, and as text elsewhere.

`explore(x)` gives one with controls.
"""

import opkit.graph  # noqa: F401 - before its modules, or two threads' imports could deadlock
from opkit.viz import arena as arena  # it registers its pictures
from opkit.viz import dispatching as dispatching  # and so does this
from opkit.viz import gradients as gradients  # and so does this
from opkit.viz import graphs as graphs  # and so does this
from opkit.viz import threads as threads  # and so does this
from opkit.viz.explorers import Explorer, explore
from opkit.viz.floats import draw_floats
from opkit.viz.picture import Picture, draw
from opkit.viz.promotion import draw_promotion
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
