"""The public API is kept for good. `python tests/test_api.py` writes api.txt, which pins it."""

import ast
import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import opkit as ok
from opkit.variants import aten, constants, functional

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("api.txt")
REFRESH = "run: python tests/test_api.py && python docs/api.py"


def load_api():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "api.py")))


@pytest.fixture(scope="module")
def api():
    return load_api()


def public_items(api):
    """Each public thing under its full name. Protocols and bases have no text of their own."""
    for module in api.modules():
        items, classes = api.contents(module)
        yield from ((f"{module.__name__}.{name}{form}", about) for name, form, about in items)
        for cls, bases in classes:
            name, form, about = cls.item
            owner = f"{module.__name__}.{name if cls.is_exported else f'<{name}>'}"
            yield owner, about
            yield from [(f"{owner}.__init__{form}", None)] * bool(form)
            yield from ((f"{owner} is {base}", None) for base in bases)
            yield from ((f"{owner}.{protocol}", None) for protocol in cls.protocols)
            for name, form, about in cls.members:
                yield f"{owner}.{name}{form}", None if form.startswith(" =") else about
    yield from ((f"$ {name}", about) for name, _, about in api.flags())


def listing(api):
    """PyTorch's spellings are pinned by name, since their arguments are the schemas'."""
    lines = [line for line, _ in public_items(api)]
    listed = {line.partition("(")[0] for line in lines}
    spellings = [
        f"opkit.{name}" for name in (*aten.__all__, *constants.__all__, *functional.__all__)
    ]
    spellings += [
        f"opkit.Tensor.{name}" for name in dir(ok.Tensor) if name not in ok.Tensor.__slots__
    ]
    return lines + sorted({name for name in spellings if "._" not in name} - listed)


def parameters_of(line):
    """Those that can be given by position, in order, and those that are keyword-only."""
    text = line[line.index("(") :].replace("=<", "='<").replace(">,", ">',").replace(">)", ">')")
    found = ast.parse(f"def f{text}: ...").body[0].args
    positional = [f"{each.arg}/" for each in found.posonlyargs] + [each.arg for each in found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults
    keywords = [each.arg for each in found.kwonlyargs]
    rest = [("*", found.vararg), ("**", found.kwarg)]

    def paired(names, values):
        return [(n, v and ast.unparse(v)) for n, v in zip(names, values, strict=True)]

    starred = [(stars, "any") for stars, parameter in rest if parameter]
    return paired(positional, defaults), {*paired(keywords, found.kw_defaults), *starred}


def only_grows(old, new):
    """Whether every call of `old` means the same to `new`: parameters with defaults were added."""
    if "(" not in old or old.partition("(")[:2] != new.partition("(")[:2]:
        return False
    (places, keywords), (new_places, new_keywords) = parameters_of(old), parameters_of(new)
    added = [*new_places[len(places) :], *new_keywords - keywords]
    displaces = ("*", "any") in keywords and len(new_places) > len(places)
    is_kept = new_places[: len(places)] == places and keywords <= new_keywords
    return is_kept and not displaces and all(default is not None for _, default in added)


def verdict(pinned, found):
    """Empty if nothing has changed."""
    added = [line for line in found if line not in pinned]
    gone = [line for line in pinned if line not in found]
    broken = [old for old in gone if not any(only_grows(old, new) for new in added)]
    lines = []
    if broken:
        lines += ["BREAK: users' code may need these. Put them back as they were:"]
        lines += [f"  - {line}" for line in broken]
    if added:
        lines += [f"ADDITION: these are new. If they are to be kept for good, {REFRESH}"]
        lines += [f"  + {line}" for line in added]
    return "\n".join(lines)


def test_the_api_is_as_pinned(api):
    if changes := verdict(PINNED.read_text(encoding="utf-8").splitlines(), listing(api)):
        pytest.fail(changes, pytrace=False)


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        ("f(a, b=<all dtypes>, c=2, *, k=None)", False),
        ("f(a, b=<all dtypes>, *, j=0, k=None)", False),
        ("f(a, b=<all dtypes>, *, j, k=None)", True),
        ("f(a, b=1, *, k=None)", True),
        ("f(x, b=<all dtypes>, *, k=None)", True),
        ("f(a, /, b=<all dtypes>, *, k=None)", True),
        ("f(a, *, b=<all dtypes>, k=None)", True),
        ("f(a, b=<all dtypes>)", True),
        ("g(a, b=<all dtypes>, *, k=None)", True),
        ("f", True),
    ],
)
def test_a_break_is_told_from_an_addition(new, breaks):
    message = verdict(["f(a, b=<all dtypes>, *, k=None)"], [new])
    assert ("BREAK" in message, f"+ {new}" in message) == (breaks, True)


def test_everything_public_is_described(api):
    assert [line for line, about in public_items(api) if about == ""] == []


def test_the_page_is_what_the_source_gives(api):
    saved = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert saved == api.page(), "run: python docs/api.py"


def test_every_error_is_made_as_the_base_is():
    errors = [getattr(ok, name) for name in ok.__all__ if name.endswith("Error")]
    assert {inspect.signature(error.__init__) for error in errors} == {
        inspect.signature(ok.OpkitError.__init__)
    }


def test_completion_offers_what_is_public():
    assert {*ok.__all__, "graph", "cuda", "kernels"} <= set(dir(ok))
    assert all(hasattr(ok, name) for name in dir(ok))


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing(load_api())) + "\n", encoding="utf-8")
