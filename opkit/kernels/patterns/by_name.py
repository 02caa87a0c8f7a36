"""Rules, kernels and gradients name the arguments that they want, and get just those."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from opkit.core.errors import SchemaError, did_you_mean


class ByName:
    """`function`, called with the values whose `names` its parameters have."""

    def __init__(self, function: Callable[..., Any], names: Sequence[str], role: str) -> None:
        parameters = inspect.signature(function).parameters.values()
        wanted = [p for p in parameters if p.name in names or p.default is p.empty]
        for parameter in wanted:
            if parameter.name not in names:
                raise SchemaError(
                    f"the {role} asks for {parameter.name!r}, but may ask only for "
                    f"{', '.join(names)}.{did_you_mean(parameter.name, names)}"
                )
        self.function = function
        self.places = {parameter.name: list(names).index(parameter.name) for parameter in wanted}

    def __call__(self, values: Sequence[Any]) -> Any:
        return self.function(**{name: values[place] for name, place in self.places.items()})
