"""Write api.md from the source and api.toml: `python docs/api.py`."""

import argparse
import enum
import importlib
import inspect
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opkit.cli import build_parser
from opkit.core.dtypes import REAL

MODULES = (
    "",
    ".kernels",
    ".cpu",
    ".cuda",
    ".graph",
    ".graph.passes",
    ".testing",
    ".viz",
    ".course",
)
LISTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

INTRODUCTION = """\
# API

What this page lists is public, and later versions keep it working. So are the schemas of the
[operators](operators.md), [PyTorch's spellings](pytorch.md) of functions, methods and dtypes, and
the [environment variables](cpu.md). Everything else may change, including the wording of messages.

A class marked *not exported* is handed to you by a public function; its members are public, but its
name is not. Plain attributes are for reading. `python docs/api.py` writes this page.
"""


class Item(NamedTuple):
    """`name` is followed by `form`: its parameters, its bases, its value, or nothing."""

    name: str
    form: str
    about: str


class Class(NamedTuple):
    item: Item
    is_exported: bool
    members: list[Item]
    protocols: list[str]


class Shown(str):
    __repr__ = str.__str__


def default_text(value):
    """The same on every version of Python and NumPy."""
    if isinstance(value, tuple) and value and isinstance(value[0], np.dtype):
        return "<all dtypes>" if value == REAL else str(tuple(dtype.name for dtype in value))
    if isinstance(value, np.dtype):
        return repr(value.name)
    return value.__name__ if inspect.isclass(value) else repr(value)


def parameters(function, skip=0):
    """Names, kinds and defaults, without annotations."""
    kept = []
    for each in list(inspect.signature(function).parameters.values())[skip:]:
        default = each.default if each.default is each.empty else Shown(default_text(each.default))
        kept.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(kept))


def summary(value):
    """The first paragraph of its docstring. What a dataclass or a named tuple makes up is none."""
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    if not text or text.startswith(f"{getattr(value, '__name__', '')}("):
        return ""
    return " ".join(text.strip().partition("\n\n")[0].split())


def own_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("opkit.")]


def member(cls, name):
    value = inspect.getattr_static(cls, name)
    if isinstance(value, classmethod) or callable(value):
        function = getattr(value, "__func__", value)
        return Item(name, parameters(function, skip=1), summary(function))
    return Item(name, "", summary(value))


def attribute(cls, name, about):
    """Only an instance has it, so look for it in the class's source."""
    sources = "\n".join(map(inspect.getsource, own_classes(cls)))
    if not re.search(rf"^    {name}(:| =)|self\.{name}\b[^\n(]* = ", sources, re.MULTILINE):
        raise AttributeError(f"api.toml lists {name!r}, which {cls.__qualname__} does not have")
    return Item(name, "", about)


def described(name, cls, listed, is_exported):
    names = listed.get("_members", "").split()
    members = [attribute(cls, key, text) for key, text in listed.items() if key[0] != "_"]
    members += [member(cls, each) for each in names if each != "__init__"]
    form = parameters(cls) if "__init__" in names else ""
    protocols = listed.get("_protocols", "").split()
    for protocol in protocols:
        if getattr(cls, protocol) is getattr(object, protocol, None):
            raise AttributeError(f"api.toml lists {protocol}, which {name} does not define")
    if issubclass(cls, enum.Enum):
        members += [_enumerator(each) for each in cls]
    return Class(Item(name, form, summary(cls)), is_exported, members, protocols)


def _enumerator(member):
    """Its value is a number, or else says what it means."""
    if isinstance(member, int):
        return Item(member.name, f" = 0x{member:02x}", "")
    return Item(member.name, "", f"{member.value.capitalize()}.")


def bases(cls):
    """Those that users may catch it by, or count on it to be."""
    is_error = issubclass(cls, BaseException)
    exported = importlib.import_module("opkit").__all__
    return [base.__name__ for base in cls.__bases__ if is_error or base.__name__ in exported]


def contents(module):
    """The functions and constants of a public module, and then its classes with their bases."""
    items, classes, prefix = [], [], module.__name__
    for name in sorted(module.__all__, key=str.lower):
        value, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.isclass(value):
            classes.append((described(name, value, LISTED.get(path, {}), True), bases(value)))
        elif inspect.isfunction(value):
            items.append(Item(name, parameters(value), summary(value)))
        elif callable(value):  # an object that acts as a function, and may have methods too
            items.append(Item(name, parameters(value), summary(type(value))))
            methods = (member(type(value), each) for each in LISTED[path]["_members"].split())
            items += [each._replace(name=f"{name}.{each.name}") for each in methods]
        else:
            about = summary(value) if inspect.ismodule(value) else LISTED["constants"].get(path, "")
            items.append(Item(name, "", about))
    for path, listed in LISTED.items():
        owner, _, name = path.rpartition(".")
        if owner == prefix and name not in module.__all__:
            cls = getattr(importlib.import_module(listed["_home"]), name)
            classes.append((described(name, cls, listed, False), []))
    return items, classes


def modules():
    return [importlib.import_module(f"opkit{name}") for name in MODULES]


def flags(parser=None):
    """Each argument of the command and of its subcommands."""
    parser = parser or build_parser()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield Item(command.prog, "", command.description)
                yield from flags(command)
        elif action.dest != "help":
            words = " ".join(filter(None, [*action.option_strings, action.metavar]))
            words = f"[{words}]" if action.nargs == "?" else words
            yield Item(f"{parser.prog} {words}", "", (action.help or "") % vars(action))


def listing(items):
    return "".join(f"- `{name}{form}`: {about}\n" for name, form, about in items)


def class_section(module, cls, parents):
    name, form, about = cls.item
    title = f"`{module.__name__}.{name}`" if cls.is_exported else f"{name} (not exported)"
    facts = [f"`{name}{form}`."] * bool(form) + [about]
    facts += [f"Derives from {', '.join(f'`{each}`' for each in parents)}."] * bool(parents)
    facts += [f"Has {', '.join(f'`{each}`' for each in cls.protocols)}."] * bool(cls.protocols)
    # An operator's method is one of PyTorch's spellings, which the introduction covers.
    members = [each for each in cls.members if not each.about.startswith("`ok.ops.aten.")]
    if members and not any(each.about for each in members):
        facts.append(", ".join(f"`{name}{form}`" for name, form, _ in members))
        members = []
    return "\n\n".join([f"### {title}", " ".join(facts), listing(members)]).rstrip() + "\n"


def page():
    parts = [INTRODUCTION]
    for module in modules():
        items, classes = contents(module)
        parts += [f"## `{module.__name__}`\n\n{summary(module)}\n"]
        parts += [listing(items)] * bool(items)
        errors = []
        for cls, parents in classes:
            if parents and not cls.members:
                errors.append(cls.item._replace(about=f"{cls.item.about} ({', '.join(parents)})"))
            else:
                parts.append(class_section(module, cls, parents))
        if errors:
            parts.append(f"### Errors\n\nEach is made as `OpkitError` is.\n\n{listing(errors)}")
    parts.append(f"## The command\n\n{listing(flags())}")
    parts.append("`opkit lab` passes whatever follows `--` to Jupyter.\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
