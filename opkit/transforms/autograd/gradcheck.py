"""`gradcheck`, which compares gradients with finite differences."""

from collections.abc import Callable, Sequence

import numpy as np

from opkit.core.creation import tensor
from opkit.core.dtypes import FLOATS, Array, float64
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError
from opkit.core.tensor import Tensor, untracked
from opkit.dispatch.nested import Path, located, on_tensors
from opkit.kernels.typed import aten
from opkit.transforms.autograd.attributes import requires_grad, requires_grad_
from opkit.transforms.autograd.engine import grad
from opkit.transforms.autograd.grad_mode import GradMode
from opkit.transforms.autograd.nodes import AutogradError


def gradcheck(
    function: Callable[..., object],
    inputs: Tensor | Sequence[object],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
) -> bool:
    """Compare each derivative of `function(*inputs)` with a central difference of step `eps`.

    It checks the inputs that require a gradient, which must be float64, and works on copies.
    It returns True, or raises an AutogradError that names the first wrong element.
    """
    arguments = [inputs] if isinstance(inputs, Tensor) else inputs
    if not callable(function) or not isinstance(arguments, list | tuple):
        raise ArgumentError("gradcheck takes a function, and a Tensor or a list of its arguments.")
    if not (eps > 0 and atol >= 0 and rtol >= 0):
        raise InvalidValueError("gradcheck: 'eps' must be positive, and tolerances not negative.")
    checked = _checked(arguments)

    def call(changes: dict[int, Array]) -> tuple[list[Tensor], dict[Path, Tensor]]:
        leaves = {id(x): _leaf(x, changes.get(id(x))) for x in checked.values()}
        copies = on_tensors(lambda x: leaves[id(x)] if id(x) in leaves else _copy(x), arguments)
        outputs = {path: y for path, y in located(function(*copies)) if y.dtype in FLOATS}
        return [leaves[id(x)] for x in checked.values()], outputs

    with GradMode(True):
        leaves, outputs = call({})
        if not outputs:
            raise InvalidValueError("gradcheck: the function returns no floating tensor.")
        analytic = {where: _jacobians(y, leaves) for where, y in outputs.items()}
        for number, (path, x) in enumerate(checked.items()):
            numeric = {where: np.empty_like(analytic[where][number]) for where in outputs}
            for index in np.ndindex(*_values(x).shape):
                above, below = (call({id(x): _moved(x, index, h)})[1] for h in (eps, -eps))
                for where in outputs:
                    with np.errstate(all="ignore"):
                        change = _values(above[where]) - _values(below[where])
                        numeric[where][(..., *index)] = change / (2 * eps)
            for where, y in outputs.items():
                names = _name("output", where), _name("input", path)
                _compare(analytic[where][number], numeric[where], y.ndim, names, atol, rtol)
    return True


def _checked(arguments: Sequence[object]) -> dict[Path, Tensor]:
    checked = {path: x for path, x in located(arguments) if requires_grad(x)}
    if not checked:
        raise InvalidValueError("gradcheck: no input requires a gradient; use .requires_grad_().")
    for path, x in checked.items():
        if x.dtype != float64:
            raise DTypeError(
                f"gradcheck: {_name('input', path)} must be float64, found {x.dtype}.\n"
                "With fewer bits, rounding swamps a finite difference."
            )
    return checked


def _jacobians(output: Tensor, leaves: list[Tensor]) -> list[Array]:
    """For each leaf, the derivatives that autograd finds: the output's axes, then the leaf's."""
    shape = _values(output).shape
    jacobians = [np.zeros(shape + _values(leaf).shape) for leaf in leaves]
    for index in np.ndindex(*shape) if requires_grad(output) else ():
        # Not 1, or a formula that forgets to multiply by `grad` could pass on a single element.
        seed = np.zeros(shape)
        seed[index] = 2
        one_hot = tensor(seed, output.dtype, output.device)
        rows = grad(output, leaves, one_hot, retain_graph=True, allow_unused=True)
        for jacobian, row in zip(jacobians, rows, strict=True):
            jacobian[index] = 0 if row is None else _values(row) / 2
    return jacobians


def _compare(
    analytic: Array, numeric: Array, rank: int, names: tuple[str, str], atol: float, rtol: float
) -> None:
    wrong = ~np.isclose(analytic, numeric, rtol=rtol, atol=atol)
    if wrong.any():
        index = tuple(np.argwhere(wrong)[0].tolist())
        raise AutogradError(
            f"gradcheck: the derivative of {names[0]} at {list(index[:rank])} by {names[1]} at "
            f"{list(index[rank:])} is wrong:\nautograd gives {analytic[index]:.6g}, finite "
            f"differences give {numeric[index]:.6g}. {wrong.sum()} of {wrong.size} differ."
        )


def _name(what: str, path: Path) -> str:
    return f"{what} {path[0] if path else 0}" + "".join(f"[{index!r}]" for index in path[1:])


def _values(x: Tensor) -> Array:
    return untracked(x).numpy().astype(float64)


def _moved(x: Tensor, index: tuple[int, ...], step: float) -> Array:
    values = _values(x)
    values[index] += step
    return values


def _copy(x: Tensor) -> Tensor:
    return aten.clone(untracked(x))


def _leaf(x: Tensor, values: Array | None) -> Tensor:
    copy = _copy(x)
    return requires_grad_(copy if values is None else aten.copy_(copy, tensor(values)))
