"""Other names for operators. Most are NumPy's, and `torch.export` writes `a & b` as `__and__`."""

from itertools import product

from opkit.dispatch import registry
from opkit.dispatch.operator import Operator
from opkit.kernels.aten import library
from opkit.kernels.patterns.alias import alias

_SAME_OVERLOADS = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "absolute": "abs",
    "negative": "neg",
    "fix": "trunc",
    "sgn": "sign",  # they differ only for complex numbers
    "clip": "clamp",
    "multiply": "mul",
    "subtract": "sub",
    "divide": "div",
    "true_divide": "div",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "not_equal": "ne",
    "concat": "cat",
    "concatenate": "cat",
    "moveaxis": "movedim",
}
_NOT_IN_PYTORCH = {
    "multiply": {"Scalar_out"},
    "subtract": {"Scalar_out"},
    "divide": {"Scalar_out", "Scalar_mode_out"},
    "true_divide": {"Scalar_out", "Scalar_mode_out", "Scalar_mode", "Tensor_mode", "out_mode"},
}


def _overloads(name: str) -> dict[str, Operator]:
    return {op.schema.overload_name: op for op in registry.overloads.get(f"aten::{name}", ())}


def define_aliases() -> None:
    """Call this when all the other operators are defined."""
    for name, target in _SAME_OVERLOADS.items():
        targets = {
            f"{name}{suffix}.{overload}": op
            for suffix in ("", "_")
            for overload, op in _overloads(target + suffix).items()
            if overload not in _NOT_IN_PYTORCH.get(name, ())
        }
        alias(library, targets)
    for name in ("max", "min"):
        forms = _overloads(f"{name}imum")
        targets = {f"{name}.other": forms[""], f"{name}.out": forms["out"]}
        alias(library, targets, takes_numbers=False)  # in max(x, 1), the 1 is an axis
    for name, kind in product(("and", "or", "xor"), ("Tensor", "Scalar")):
        new, in_place = (_overloads(f"bitwise_{name}{suffix}")[kind] for suffix in ("", "_"))
        alias(library, {f"__{name}__.{kind}": new, f"__i{name}__.{kind}": in_place})
    for name, side in (("__lshift__", "left"), ("__rshift__", "right")):
        forms = _overloads(f"bitwise_{side}_shift")
        alias(
            library, {f"{name}.Tensor": forms["Tensor"], f"{name}.Scalar": forms["Tensor_Scalar"]}
        )
