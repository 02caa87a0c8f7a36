"""Dispatch tables, against the ones that PyTorch computes for the same registrations."""

import itertools
import random
import re

import pytest

import opkit as ok

IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
NON_FUNCTIONAL = "CompositeExplicitAutogradNonFunctional"
COMMON = ("CPU", "CUDA", "Meta", "AutogradCPU", "AutogradCUDA", "Autograd", IMPLICIT, EXPLICIT)
RARE = ("CPU", "CUDA", "FPGA", "AutogradCPU", "AutogradOther", "Autograd")
RARE += (IMPLICIT, EXPLICIT, NON_FUNCTIONAL)
OWN_BACKEND = ("PrivateUse1", "AutogradPrivateUse1", "AutogradMeta", "Meta", IMPLICIT, "Autograd")
ABOVE = ("BackendSelect", "ADInplaceOrView", "Python", "AutocastCPU", IMPLICIT, EXPLICIT)
SCHEMA = "f(Tensor x) -> Tensor"


def subsets(keys):
    return [c for count in range(len(keys) + 1) for c in itertools.combinations(keys, count)]


def our_table(keys, define_at):
    """For each key: where its kernel came from, by which rule, and whether it falls through."""
    with ok.Library("demo") as library:
        for place, key in enumerate([*keys[:define_at], None, *keys[define_at:]]):
            library.define(SCHEMA) if place == define_at else library.impl("f", lambda x: x, key)
        table = ok.find_op("demo::f").table()
    return {key: (entry.source, entry.rule, entry.is_fallthrough) for key, entry in table.items()}


def their_table(torch, keys, wanted):
    library = torch._C._dispatch_library("FRAGMENT", "tables", "")
    library.def_(SCHEMA)
    for key in keys:
        library.impl_t_t("f", dispatch=key, debug=key)
    dump = torch._C._dispatch_dump_table("tables::f")
    library.reset()
    table = dict.fromkeys(wanted, (None, "missing", False))
    for key, origin, rule in re.findall(r"^(\w+): (.*?) ?\[([\w ]+)\]$", dump, re.MULTILINE):
        source = {"backend fallback": "fallback", "ambiguous autogradother": None}.get(rule, origin)
        table[key] = source, rule, origin.startswith("fallthrough")
    return {key: table[key] for key in wanted}


@pytest.mark.parametrize(
    "keys", [COMMON, RARE, OWN_BACKEND, ABOVE], ids=["common", "rare", "own backend", "above"]
)
def test_every_subset_in_any_order_gives_pytorchs_table(torch, keys):
    rng = random.Random(0)
    for subset in subsets(keys):
        orders = [subset, subset[::-1], *(rng.sample(subset, len(subset)) for _ in range(2))]
        for order in orders:
            ours = our_table(order, define_at=rng.randint(0, len(order)))
            assert ours == their_table(torch, order, ours), order


def test_after_any_removal_the_table_is_as_if_that_kernel_had_never_been(lib):
    rng = random.Random(1)
    op = lib.define(SCHEMA.replace("f(", "g("))
    for _ in range(20):
        left = {key: lib.impl("g", lambda x: x, key) for key in rng.sample(RARE, len(RARE))}
        for key in rng.sample(RARE, len(RARE)):
            left.pop(key).remove()
            now = {k: (e.source, e.rule, e.is_fallthrough) for k, e in op.table().items()}
            assert now == our_table(list(left), 0)


SHORT = {"I": IMPLICIT, "E": EXPLICIT, "N": NON_FUNCTIONAL, "A": "Autograd", "fb": "fallback"}
COLUMNS = ("Undefined", "CPU", "CUDA", "FPGA", "AutogradCPU", "AutogradCUDA", "AutogradOther")


@pytest.mark.parametrize(
    ("registered", "sources"),
    [
        ("CPU", "- CPU - - fb fb fb"),
        ("I", "I I I I I I I"),
        ("I A", "I I I I I I I"),
        ("I CPU", "I CPU I I fb I I"),
        ("I CPU A", "I CPU I I A I I"),
        ("I FPGA", "I I I FPGA I I -"),
        ("I FPGA A", "I I I FPGA I I -"),
        ("E", "E E E E fb fb fb"),
        ("E I", "E E E E fb fb fb"),
        ("E A", "E E E E A A A"),
        ("I N", "N N N N I I I"),
    ],
)
def test_tables_worth_knowing_by_heart(registered, sources):
    table = our_table([SHORT.get(key, key) for key in registered.split()], 0)
    wanted = [None if key == "-" else SHORT.get(key, key) for key in sources.split()]
    assert [table[key][0] for key in COLUMNS] == wanted


def test_ambiguity_raises_at_the_call_and_a_direct_kernel_cures_it(lib):
    lib.device("board", "FPGA")
    x = ok.empty(1, device="board")
    op = lib.op("f(Tensor x) -> str", lambda x: "catch-all")
    assert op(x) == "catch-all"
    lib.impl("f", lambda x: "FPGA", "FPGA")
    assert op(ok.empty(1)) == "catch-all"
    with pytest.raises(ok.UnsupportedError, match="ambiguous on AutogradOther"):
        op(x)
    with ok.exclude_keys("Autograd"):
        assert op(x) == "FPGA"
    lib.impl("f", lambda x: "AutogradOther", "AutogradOther")
    assert op(x) == "AutogradOther"


def test_changing_the_table_that_was_handed_out_changes_no_call(lib):
    op = lib.op("f() -> int", lambda: 1)
    op.table().clear()
    assert op() == 1


def test_a_missing_row_is_explained():
    table = ok.ops.aten.exp.default.table()
    with pytest.raises(KeyError, match=r"is an alias.*\nHere it is the source of .*AutogradCPU"):
        table["Autograd"]
    with pytest.raises(
        ok.OpkitError, match=r"^aten::exp: there is no key 'cpu'. Did you mean 'CPU'"
    ):
        table["cpu"]
    assert table.get("Autograd") is None
