"""What to say when `opkit` or a tensor has no such name."""

from collections.abc import Callable, Collection

from opkit.core.errors import did_you_mean
from opkit.variants import aten

_FUNCTIONAL = "The operators behind torch.nn.functional are functions here, such as ok.linear."
_OF_THE_MODULE = {
    "nn": f"It is an operator stack, and has no nn.Module. {_FUNCTIONAL}",
    "optim": "It is an operator stack, and has no optimizers. Write p -= lr * p.grad in no_grad().",
    "autograd": "Use ok.grad, ok.gradcheck or ok.register_gradient.",
    "compile": "Use ok.graph.capture and then ok.graph.compile.",
    "library": "Use ok.Library.",
    "linalg": "For a norm, use ok.norm. It has no solvers or decompositions.",
    "interpolate": "Use the operator for the mode, such as ok.upsample_bilinear2d.",
    "special": "Those of its functions that opkit has are functions here, such as ok.erf.",
    "dropout2d": "Use ok.feature_dropout.",
    "asarray": "Use ok.as_tensor.",
    "Generator": "There is one generator. Use ok.manual_seed.",
    **{
        f"{name}Tensor": f"Use ok.tensor(data, dtype=ok.{name.lower()})."
        for name in ("Float", "Double", "Half", "Long", "Int", "Bool")
    },
    "set_num_threads": "Use ok.cpu.set_num_threads.",
    "get_num_threads": "Use ok.cpu.get_num_threads.",
    "array": "Use ok.tensor.",
}
_OF_A_TENSOR = {
    "astype": "Use .to(dtype).",
    "copy": "Use .clone() for a copy, or .copy_(source) to write into it.",
    "fill": "Use .fill_(value).",
    "retain_grad": "Use ok.grad(output, tensor) for the gradient of a tensor that is no leaf.",
    "register_hook": "Use ok.grad(output, tensor) to see a gradient.",
    "untyped_storage": "Use .storage.",
    "random_": "Use .copy_(ok.randint_like(x, low, high)).",
    "resize_": "A tensor keeps its shape. Use x = x.reshape(shape).",
    **{
        f"{name}_": f"There are no views in place. Use x = x.{name}(...)."
        for name in ("t", "transpose", "squeeze", "unsqueeze", "detach")
    },
}


class MissingName(AttributeError):
    """Its message is worked out when shown, since `hasattr` need not wait for a suggestion."""

    def __init__(self, message: Callable[[], str]) -> None:
        super().__init__(name=None)  # or Python would add a suggestion of its own
        self.message = message

    def __str__(self) -> str:
        return self.message()

    def __reduce__(self) -> tuple[type[AttributeError], tuple[str]]:
        return AttributeError, (str(self),)


def not_in_the_module(name: str, names: Collection[str]) -> MissingName:
    def message() -> str:
        hint = f" {_OF_THE_MODULE[name]}" if name in _OF_THE_MODULE else did_you_mean(name, names)
        return f"module 'opkit' has no attribute {name!r}.{hint}"

    return MissingName(message)


def not_of_a_tensor(name: str, tensor_class: type) -> MissingName:
    def message() -> str:
        if name in _OF_A_TENSOR:
            hint = f" {_OF_A_TENSOR[name]}"
        elif name in aten.__all__:
            hint = f" As in PyTorch, that is only a function: use ok.{name}."
        else:
            hint = did_you_mean(name, (each for each in dir(tensor_class) if each[0] != "_"))
        return f"a Tensor has no attribute {name!r}.{hint}"

    return MissingName(message)
