"""Pictures. `draw(x)` gives one that shows as an image in a notebook, and as text elsewhere."""

from opkit.viz.picture import Picture, draw

__all__ = ["Picture", "draw"]
