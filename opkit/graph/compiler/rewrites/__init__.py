"""Rewrites: passes that put a fused operator in place of a pattern of aten nodes.

Each takes a lowered graph whose values have shapes, and returns a new one. A program for the CPU
runs them in this order, and then folds what they add on constants, such as the packing of weights.
"""

from collections.abc import Callable

from opkit.graph.compiler.rewrites.attention import fuse_attention
from opkit.graph.compiler.rewrites.batch_norm import fold_batch_norm
from opkit.graph.compiler.rewrites.convolution import fuse_convolution
from opkit.graph.compiler.rewrites.layout import choose_layout
from opkit.graph.compiler.rewrites.linear import fuse_linear
from opkit.graph.compiler.rewrites.norms import fuse_norms
from opkit.graph.compiler.rewrites.quantized import fuse_quantized_linear
from opkit.graph.ir.graph import Graph

REWRITES: dict[str, Callable[[Graph], Graph]] = {
    "fuse_norms": fuse_norms,
    "fuse_attention": fuse_attention,
    "fuse_quantized_linear": fuse_quantized_linear,
    "fold_batch_norm": fold_batch_norm,
    "fuse_convolution": fuse_convolution,
    "choose_layout": choose_layout,
    "fuse_linear": fuse_linear,
}
