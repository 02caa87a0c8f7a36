"""A mode that writes down every call."""

from typing import Any

from opkit.dispatch.operator import Operator
from opkit.dispatch.tracing import summary
from opkit.transforms.modes import DispatchMode


class LoggingMode(DispatchMode):
    """Keeps a line of text for each call in `lines`. It keeps no tensor alive."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        defaults = {argument.name: summary(argument.default) for argument in op.schema.arguments}
        keywords = {name: summary(value) for name, value in kwargs.items()}
        changed = [f"{name}={text}" for name, text in keywords.items() if text != defaults[name]]
        call = f"{op.name}({', '.join([*map(summary, args), *changed])})"
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            self.lines.append(f"{call} raised {type(error).__name__}")
            raise
        self.lines.append(f"{call} -> {summary(result)}")
        return result

    def __repr__(self) -> str:
        return "\n".join(self.lines) or "no calls"
