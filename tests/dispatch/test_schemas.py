"""The schema parser, against every aten schema in PyTorch and against nonsense."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opkit as ok
from opkit.dispatch.parser import MAX_DEPTH, MAX_LENGTH, MAX_LIST_LENGTH


@pytest.fixture(scope="module")
def aten(torch):
    """Each schema as PyTorch holds it, beside opkit's parse of its text."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    find = torch._C._dispatch_find_schema_or_throw
    schemas = [find(*name.partition(".")[::2]).schema() for name in names]
    assert len(schemas) > 3000
    return [(schema, ok.parse_schema(str(schema))) for schema in schemas]


def test_every_aten_schema_prints_back_the_same(aten):
    assert [str(ours) for _, ours in aten] == [str(theirs) for theirs, _ in aten]


PYTORCH_KINDS = {"Scalar": "NumberType", "Device": "DeviceObjType", "str": "StringType"}
PYTORCH_KINDS |= {"Stream": "StreamObjType", "DeviceIndex": "IntType"}


def same_type(ours, theirs):
    if ours.kind.startswith("__torch__"):
        return theirs.kind() == "ClassType" and theirs.qualified_name() == ours.kind
    kind = PYTORCH_KINDS.get(ours.kind, f"{ours.kind[0].upper()}{ours.kind[1:]}Type")
    parts = theirs.containedTypes()
    return theirs.kind() == kind and all(
        same_type(a, b) for a, b in zip(ours.items, parts, strict=True)
    )


def list_length(type_):
    return list_length(type_.items[0]) if type_.kind == "Optional" else type_.length


def test_every_aten_schema_has_the_structure_that_pytorch_gives_it(aten):
    for theirs, ours in aten:
        assert (ours.name, ours.overload_name) == (theirs.name, theirs.overload_name)
        assert ours.is_mutable == theirs.is_mutable, ours
        assert len(ours.arguments) == len(theirs.arguments), ours
        pairs = zip(ours.arguments + ours.returns, theirs.arguments + theirs.returns, strict=True)
        for a, b in pairs:
            assert (a.name, a.kwarg_only, list_length(a.type)) == (b.name, b.kwarg_only, b.N), ours
            assert same_type(a.type, b.real_type), (ours, a)
            assert a.type.is_written == bool(b.alias_info and b.alias_info.is_write), ours
            assert (a.type.leaf.alias is None) == (b.alias_info is None), ours
            if a.type.kind == "Tensor" and a.type.alias:
                assert set(a.type.alias.sets) == b.alias_info.before_set, ours
                assert set(a.type.alias.after or a.type.alias.sets) == b.alias_info.after_set, ours


def test_every_aten_default_has_the_value_that_pytorch_gives_it(aten):
    enums = {
        "ScalarType": {4: "int64"},
        "MemoryFormat": {0: "contiguous"},
        "Layout": {0: "strided"},
    }
    for theirs, ours in aten:
        for a, b in zip(ours.arguments, theirs.arguments, strict=True):
            assert (a.default_text is not None) == b.has_default_value(), ours
            wanted = b.default_value
            if a.type.leaf.kind in enums and wanted is not None:
                wanted = enums[a.type.leaf.kind][wanted]
            assert a.default == wanted, (ours, a)


def test_every_aten_schema_can_be_defined(aten):
    with ok.Library("mirror") as mirror:
        for _, schema in aten:
            op = mirror.define(str(schema).removeprefix("aten::"))
            assert op.schema.arguments == schema.arguments


def test_the_fields_of_a_schema():
    schema = ok.parse_schema(
        "demo::scale.out(Tensor x, float k=2., *, Tensor(a!) out) -> Tensor(a!)"
    )
    assert (schema.name, schema.overload_name) == ("demo::scale", "out")
    assert [(a.name, a.kwarg_only) for a in schema.arguments] == [
        ("x", False),
        ("k", False),
        ("out", True),
    ]
    assert (schema.arguments[1].default, len(schema.returns), schema.is_mutable) == (2.0, 1, True)
    assert schema == ok.parse_schema(str(schema))


@pytest.mark.parametrize(
    ("argument", "default"),
    [
        ("int[2] size=[2, 2]", [2, 2]),
        ("int[2] size=3", [3, 3]),
        ('str sep="a, b"', "a, b"),
        ("str s=') -> ()'", ") -> ()"),
        (r'str s="\"\n\\\101"', '"\n\\A'),
        ("float eps=1e-05", 1e-5),
        ("float k=-1", -1.0),
        ("int reduction=Mean", 1),
        ("int[]? dims=None", None),
        ("bool[2] mask=[True, False]", [True, False]),
        ("Scalar s=1", 1),
    ],
)
def test_defaults_in_the_corners(argument, default, torch):
    text = f"f({argument}) -> ()"
    ours = ok.parse_schema(text)
    assert str(ours) == text
    assert repr(ours.arguments[0].default) == repr(default)
    assert torch._C.parse_schema(text).arguments[0].default_value == default


@pytest.mark.parametrize("name", ["half", "float", "double", "short", "int", "long", "bool"])
def test_a_dtype_default_by_name_is_the_one_by_number(name, torch):
    text = f"f(ScalarType t={name}) -> ()"
    ours, reprinted = ok.parse_schema(text), ok.parse_schema(str(torch._C.parse_schema(text)))
    assert ours.arguments[0].default == reprinted.arguments[0].default
    assert f"torch.{ours.arguments[0].default}" == str(getattr(torch, name))


def test_suffixes_bind_from_left_to_right():
    a, b = ok.parse_schema("f(int[]? a, int?[] b) -> ()").arguments
    assert (a.type.kind, a.type.items[0].kind) == ("Optional", "List")
    assert (b.type.kind, b.type.items[0].kind) == ("List", "Optional")


def test_the_short_mark_for_a_written_tensor(torch):
    text = "f(Tensor! a, Tensor!? b, Tensor[]! c, Tensor d) -> ()"
    ours, theirs = ok.parse_schema(text), torch._C.parse_schema(text)
    assert str(ours) == text
    assert [a.type.is_written for a in ours.arguments] == [a.is_write for a in theirs.arguments]


@pytest.mark.parametrize(
    ("marked", "suggestion"),
    [
        ("f(^double s) -> ()", "Write 'float'"),
        ("f(^int64_t n) -> ()", "Write 'int'"),
        ("f(^Tensr x) -> ()", "Did you mean 'Tensor'"),
        ("f(^Optional[int] x) -> ()", "T?"),
        ("f(^x: Tensor) -> ()", "The type comes first"),
        ("f(Tensor^) -> ()", "has a name"),
        ("f(Tensor x)^", "-> ()"),
        ("f(Tensor x) -> ^None", "()"),
        ("f(Tensor x) -> Tensor^, Tensor", "brackets"),
        ("f(Tensor x ^Tensor y) -> ()", "reads like"),
        ("f(int x=1, ^int y) -> ()", "put '*' before it"),
        ("f(int x, ^int x) -> ()", "Rename"),
        ("f(int x=^None) -> ()", "'int?'"),
        ("f(int x=^1.5) -> ()", "Change one"),
        ("f(bool x=^true) -> ()", "Did you mean 'True'"),
        ('f(str s=^"open) -> ()', "two quotes"),
        ("f(int[^-1] x) -> ()", "int[2]"),
        ("f(Tensor(a ^x) -> ()", "(a!)"),
        ("f(Dict^[str, int] d) -> ()", "round brackets"),
        ("f(Dict(^int[], int) d) -> ()", "int, float, bool, str"),
        ("f(int x, *^) -> ()", "keyword-only"),
        ("f.^default(int x) -> ()", "choose another"),
        ("^", "reads like"),
    ],
)
def test_a_bad_schema_gets_a_caret_and_a_suggestion(marked, suggestion):
    with pytest.raises(ok.SchemaError) as caught:
        ok.parse_schema(marked.replace("^", ""))
    _, shown, caret, hint = str(caught.value).splitlines()
    assert shown == "  " + marked.replace("^", "")
    assert caret == " " * (2 + marked.index("^")) + "^"
    assert suggestion in hint


def test_the_caret_finds_its_place_in_a_long_schema_over_several_lines():
    padding = "".join(f"int a{n},\n\t" for n in range(50))
    with pytest.raises(ok.SchemaError) as caught:
        ok.parse_schema(f"f({padding} double s, {padding}) -> ()")
    _, shown, caret, _ = str(caught.value).splitlines()
    assert shown[caret.index("^") :].startswith("double s")
    assert len(shown) <= 100


LIMITS = {
    "length": (MAX_LENGTH, lambda n: "f() -> ()".ljust(n)),
    "suffixes": (MAX_DEPTH, lambda n: f"f(int{'[]' * n} x) -> ()"),
    "dicts": (MAX_DEPTH, lambda n: f"f({'Dict(str, ' * n}int{')' * n} x) -> ()"),
    "both": (MAX_DEPTH, lambda n: f"f(Dict(str, int{'[]' * 8}){'[]' * (n - 9)} x) -> ()"),
    "default": (MAX_DEPTH, lambda n: f"f(Any x={'[' * n}1{']' * n}) -> ()"),
    "list": (MAX_LIST_LENGTH, lambda n: f"f(int[{n}] x=1) -> ()"),
}


@pytest.mark.parametrize(("limit", "make"), LIMITS.values(), ids=LIMITS)
def test_limits_are_exact_and_stated(limit, make):
    assert str(ok.parse_schema(make(limit))) == make(limit).strip()
    with pytest.raises(ok.SchemaError) as caught:
        ok.parse_schema(make(limit + 1))
    assert str(limit) in str(caught.value).replace(",", "")
    for absurd in (limit * 40, 10**6):
        with pytest.raises(ok.SchemaError):
            ok.parse_schema(make(absurd))


@pytest.mark.parametrize("junk", ["(", '"\\', "9", "\\", "é", "a.", "[", "*,"])
@pytest.mark.parametrize("start", ["", "f(", "f(int x=", "f(int[", "f() -> "])
def test_a_long_run_of_junk_gets_a_short_error(start, junk):
    with pytest.raises(ok.SchemaError) as caught:
        ok.parse_schema(start + junk * 4900)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize("text", [None, 3, b"f() -> ()"])
def test_a_schema_is_text(text):
    with pytest.raises(ok.ArgumentError, match="a schema is a str"):
        ok.parse_schema(text)


def parses_stably_or_is_refused(text):
    try:
        schema = ok.parse_schema(text)
    except ok.SchemaError as error:
        assert len(str(error).splitlines()) <= 5
    else:
        assert ok.parse_schema(str(schema)) == schema


SEEDS = (
    "a :: f . o ( Tensor ( a! ) x , int [ 2 ] ? s = [ 1 , 2 ] , * , str m = 'a' ) -> Tensor ( a! )",
    "f ( Dict ( str , Tensor ( a -> * ) [ ] ) d , ScalarType t = 4 ) -> ( int n , float [ ] )",
    "f ( Device ? d = None , MemoryFormat m = 0 , Scalar s = -1.5 , Any a = [ ] ) -> ( )",
)
WORDS = sorted({*" ".join(SEEDS).split(), "", "1e999", "9" * 40, "__torch__", "|", "True", '"'})


@settings(max_examples=1000)
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0, 40), st.sampled_from(WORDS))))
def test_fuzz_with_mutated_schemas(seed, edits):
    words = seed.split()
    for place, word in edits[:3]:
        words[place % len(words)] = word
    parses_stably_or_is_refused(" ".join(words))


@given(st.sampled_from(["", "f(", "f(str s=", "f(str s='", "f(int x) -> "]), st.text())
def test_fuzz_with_any_text(start, text):
    parses_stably_or_is_refused(start + text)
    parses_stably_or_is_refused(start + text + "') -> ()")
