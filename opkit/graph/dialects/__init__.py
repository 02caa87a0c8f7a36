"""The aten and canonical dialects, and the two ways to get an aten graph: import and capture."""

from opkit.graph.dialects import aten, canonical  # importing a dialect registers it

__all__ = ["aten", "canonical"]
