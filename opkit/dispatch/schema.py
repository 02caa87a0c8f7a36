"""An operator's signature as a structure. `str` prints it the way PyTorch writes it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Alias:
    """A mark such as `(a!)`: values in one set share memory, and `!` says that it is written.

    `Tensor!` is short for a written value in a set of its own, and names no set.
    """

    sets: tuple[str, ...]
    writes: bool = False
    after: tuple[str, ...] = ()  # `(a -> *)`: the sets that it has joined after the call

    def __str__(self) -> str:
        if not self.sets:
            return "!"
        after = f" -> {'|'.join(self.after)}" if self.after else ""
        return f"({'|'.join(self.sets)}{'!' * self.writes}{after})"


@dataclass(frozen=True)
class Type:
    """A named type such as "Tensor", or a "List", "Optional" or "Dict" of `items`."""

    kind: str
    items: tuple["Type", ...] = ()
    length: int | None = None
    alias: Alias | None = None

    @property
    def leaf(self) -> "Type":
        """What is left without the `?` and `[]` suffixes."""
        return self.items[0].leaf if self.kind in ("List", "Optional") else self

    @property
    def depth(self) -> int:
        """How many lists, optionals and dicts lie around its innermost type."""
        return max((item.depth + 1 for item in self.items), default=0)

    @property
    def is_written(self) -> bool:
        """Whether the operator changes the value."""
        return bool(self.alias and self.alias.writes) or any(i.is_written for i in self.items)

    def __str__(self) -> str:
        alias = self.alias or ""
        if self.kind == "Optional":
            return f"{self.items[0]}?"
        if self.kind == "List":
            return f"{self.items[0]}[{'' if self.length is None else self.length}]{alias}"
        if self.kind == "Dict":
            return f"Dict({self.items[0]}, {self.items[1]}){alias}"
        return f"{self.kind}{alias}"


@dataclass(frozen=True)
class Argument:
    """An argument or a return. A return may have no name."""

    name: str
    type: Type
    kwarg_only: bool = False
    default_text: str | None = None  # None: there is no default
    default: object = field(default=None, compare=False)

    def __str__(self) -> str:
        default = "" if self.default_text is None else f"={self.default_text}"
        return f"{self.type} {self.name}{default}".rstrip()


@dataclass(frozen=True, repr=False)
class Schema:
    """`name` holds the namespace, as in "aten::exp"; `overload_name` may be empty."""

    name: str
    overload_name: str
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]

    @property
    def full_name(self) -> str:
        """The name that finds this overload, such as "aten::exp.out"."""
        return f"{self.name}.{self.overload_name}" if self.overload_name else self.name

    @property
    def is_mutable(self) -> bool:
        """Whether it writes to an argument, as `out=` and in-place operators do."""
        return any(argument.type.is_written for argument in self.arguments)

    def __str__(self) -> str:
        parts = [str(argument) for argument in self.arguments]
        positional = sum(not argument.kwarg_only for argument in self.arguments)
        if positional < len(parts):
            parts.insert(positional, "*")
        returns = ", ".join(map(str, self.returns))
        if len(self.returns) != 1:
            returns = f"({returns})"
        return f"{self.full_name}({', '.join(parts)}) -> {returns}"

    def __repr__(self) -> str:
        return f"Schema({str(self)!r})"
