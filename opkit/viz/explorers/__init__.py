"""Explorers: pictures with controls. Each kind is a `Scene`, in a file of its own."""

import inspect
from collections.abc import Callable
from types import UnionType

from opkit.backends.cuda.kernel import Kernel
from opkit.backends.cuda.profile import Profile
from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import ArgumentError
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import Overloads
from opkit.dispatch.operator import Operator
from opkit.graph.ir.graph import Graph
from opkit.viz.explorers.dispatch import DispatchScene
from opkit.viz.explorers.explorer import Explorer, Scene
from opkit.viz.explorers.promotion import PromotionScene, is_operand
from opkit.viz.explorers.shapes import ShapesScene
from opkit.viz.explorers.strides import StridesScene
from opkit.viz.explorers.threads import KernelScene, ProfileScene

__all__ = ["Explorer", "explore"]

_SCENES: dict[type | UnionType, Callable[..., Scene]] = {
    Operator | Overloads: DispatchScene,
    Kernel: KernelScene,
    Profile: ProfileScene,
    Graph: ShapesScene,
}
_FORMS = (
    "It takes a tensor or a descriptor; two operands; an operator and its arguments;\n"
    "a CUDA kernel, grid, block and arguments; a profile; or a graph."
)


def explore(subject: object, /, *args: object, **kwargs: object) -> Explorer:
    """A picture with controls. It works on copies, so nothing that you pass is changed.

    explore(x)                          the strides and layout of a tensor or descriptor
    explore(a, b)                       the promotion of two tensors, dtypes or numbers
    explore(op, *args, **kwargs)        an operator's table, and the path of that call
    explore(kernel, grid, block, ...)   a CUDA launch, step by step; or explore(profile)
    explore(g, rule=None)               shape inference over a graph, node by node
    """
    scene = _scene(subject, args)
    try:
        inspect.signature(scene).bind(subject, *args, **kwargs)
    except TypeError as error:
        raise ArgumentError(
            f"explore: {error}.\n{_FORMS}\nTo move a control, use .set()."
        ) from None
    return Explorer(scene(subject, *args, **kwargs))


def _scene(subject: object, args: tuple[object, ...]) -> Callable[..., Scene]:
    for kind, scene in _SCENES.items():
        if isinstance(subject, kind):
            return scene
    if args and is_operand(subject):
        return PromotionScene
    if isinstance(subject, Tensor | TensorDescriptor):
        return StridesScene
    raise ArgumentError(f"cannot explore a {type(subject).__name__}.\n{_FORMS}")
