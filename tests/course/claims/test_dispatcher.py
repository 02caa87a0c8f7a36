"""What lessons 04, 05 and 06 say of PyTorch, asked of PyTorch."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest

import opkit as ok
from opkit.course import notebooks

pytestmark = pytest.mark.slow

IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
NO_AUTOGRAD_KERNEL = "an autograd kernel was not registered"


def cells(number, kind):
    (file,) = notebooks.folder().glob(f"{number:02}_*.ipynb")
    return [cell for cell in nbformat.read(file, as_version=4).cells if cell.cell_type == kind]


def prose(number):
    return "\n".join(cell.source for cell in cells(number, "markdown"))


def printed(number, source):
    """The saved output of the cell that holds `source`."""
    (cell,) = [cell for cell in cells(number, "code") if source in cell.source]
    return "".join(output["text"] for output in cell.outputs)


@pytest.fixture
def theirs(torch):
    with torch.library._scoped_library("claims", "FRAGMENT") as library:
        yield library


def table(torch, name):
    return dict(line.split(": ", 1) for line in torch._C._dispatch_dump_table(name).splitlines())


def logged(torch, function):
    names = []

    class Logger(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    with Logger():
        function()
    return names


@pytest.mark.parametrize("number", [4, 5, 6])
def test_the_pytorch_example_runs(torch, number, tmp_path):
    """In a process of its own, since its registrations are for good."""
    (example,) = re.findall(r"```python\n(.*?)```", prose(number), re.DOTALL)
    (tmp_path / "example.py").write_text(example, encoding="utf-8")
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("number", [4, 5, 6])
def test_each_cpp_name_is_in_its_header(torch, number):
    rows = re.findall(r"\| `(\w+)` \| `(\S+\.h)` \|", prose(number))
    assert len(rows) >= 4
    for name, header in rows:
        text = (Path(torch.__file__).parent / "include" / header).read_text(encoding="utf-8")
        assert re.search(rf"\b{name}\b", text), (name, header)


def clip(x, limit):
    np.clip(x.numpy(), -limit, limit, out=x.numpy())


def test_a_mark_alone_does_not_count_a_write(torch, theirs):
    def gradient(change):
        w, x = torch.ones(2, requires_grad=True), torch.tensor([3.0, -5.0])
        loss = (w * x).sum()
        change(x, 1.0)
        loss.backward()
        return w.grad.tolist()

    def counted(x, limit):
        clip(x, limit)
        torch.autograd.graph.increment_version(x)

    for name, mark, kernel in [("a", "", clip), ("b", "(a!)", clip), ("c", "(a!)", counted)]:
        theirs.define(f"{name}(Tensor{mark} x, float limit) -> ()")
        theirs.impl(name, kernel, "CPU")
    schema = "(Tensor(a!) x, float limit) -> ()"
    custom = torch.library.custom_op("claims::custom", clip, mutates_args=["x"], schema=schema)
    assert gradient(torch.ops.claims.a) == gradient(torch.ops.claims.b) == [1, -1]
    for change in (torch.ops.claims.c, custom, torch.Tensor.mul_):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradient(change)


def test_an_unmarked_write_is_dead_code_and_opcheck_finds_it(torch, theirs):
    from torch.fx.experimental.proxy_tensor import make_fx

    for name, mark in [("unmarked", ""), ("marked", "(a!)")]:
        theirs.define(f"{name}(Tensor{mark} x, float limit) -> ()")
        theirs.impl(name, clip, "CPU")
        op = getattr(torch.ops.claims, name).default
        traced = make_fx(lambda x: (op(x, 1.0), x + 1)[1])(torch.ones(2))  # noqa: B023
        traced.graph.eliminate_dead_code()
        assert (op in [node.target for node in traced.graph.nodes]) == bool(mark)
    with pytest.raises(Exception, match="not defined as mutable"):
        args = (torch.tensor([3.0]), 1.0)
        torch.library.opcheck(torch.ops.claims.unmarked.default, args, test_utils="test_schema")


def test_the_schemas_shown_are_pytorchs(torch, theirs):
    for line in printed(4, '"functional"').splitlines():
        schema = line[12:]
        name, _, overload = schema[len("aten::") : schema.index("(")].partition(".")
        assert str(getattr(getattr(torch.ops.aten, name), overload or "default")._schema) == schema
    theirs.define('tile(Tensor x, int[2] size=[2, 2], *, str sep="a, b") -> ()')
    defaults = [a.default_value for a in torch.ops.claims.tile.default._schema.arguments]
    assert defaults == [None, [2, 2], "a, b"]
    with pytest.raises(RuntimeError, match="`float` instead of `double`"):
        theirs.define("scale(Tensor x, double s) -> Tensor")


def test_binding_converts_and_leaves_out_trailing_defaults(torch, theirs):
    got, x = [], torch.ones(1)
    theirs.define("pool(Tensor x, int[2] size=2, Tensor? mask=None, *, float scale=1.) -> ()")
    theirs.impl("pool", lambda x, *rest, **named: got.append((rest, named)), "CPU")
    pool = torch.ops.claims.pool
    pool(x, scale=4, size=3)
    pool(x, [1, 2, 3])
    pool(x, 2)
    assert repr(got) == "[(([3, 3],), {'scale': 4.0}), (([1, 2, 3],), {}), ((), {})]"
    for args in [([2, 1.5],), (2, None, 0.5)]:
        with pytest.raises(RuntimeError):
            pool(x, *args)


def test_the_bare_name_chooses_the_same_overloads(torch):
    x = torch.ones(2)
    chosen = [torch._C._jit_resolve_packet("aten::pow", *args) for args in [(x, x), (x, 2), (2, x)]]
    assert chosen == re.findall(r"aten::pow\.(\w+)", printed(4, "ok.explain(aten.pow"))


def test_python_kernels_are_not_compared_and_mutates_args_is_required(torch, theirs):
    def scale(x: torch.Tensor, k: float) -> torch.Tensor:
        return x * k

    theirs.define("repeat(Tensor x, int k) -> Tensor")
    theirs.impl("repeat", scale, "CPU")
    assert torch.ops.claims.repeat(torch.ones(1), 3).item() == 3
    with pytest.raises(TypeError, match="mutates_args"):
        torch.library.custom_op("claims::scale", scale)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_kernels_pile_up_and_schemas_do_not(torch, theirs):
    x = torch.ones(1)
    theirs.impl("half", lambda x: x / 2, "CPU")
    theirs.define("half(Tensor x) -> Tensor")
    with torch.library._scoped_library("claims", "FRAGMENT") as patch:
        patch.impl("half", lambda x: x * 42, "CPU")
        assert torch.ops.claims.half(x).item() == 42
        with pytest.raises(RuntimeError, match="multiple times"):
            patch.define("half(Tensor x) -> Tensor")
    assert torch.ops.claims.half(x).item() == 0.5


@pytest.mark.parametrize(("over_operators", "wanted"), [(False, 1), (True, 7)])
def test_a_cpu_kernel_takes_the_gradient_from_a_catch_all(torch, theirs, over_operators, wanted):
    def slope():
        x = torch.tensor(3.0, requires_grad=True)
        (torch.ops.claims.square(x) + x).backward()
        return x.grad.item()

    def through_numpy(x):
        return torch.tensor(np.square(x.detach().numpy()))

    theirs.define("square(Tensor x) -> Tensor")
    theirs.impl("square", lambda x: x * x)
    assert slope() == 7
    assert table(torch, "claims::square")["AutogradCPU"].endswith("[math kernel]")
    theirs.impl("square", torch.square if over_operators else through_numpy, "CPU")
    with pytest.warns(UserWarning, match=NO_AUTOGRAD_KERNEL):
        assert slope() == wanted


def test_keys_and_their_order(torch):
    for device, grad in [("cpu", False), ("cpu", True), ("meta", False)]:
        keys = str(torch._C._dispatch_keys(torch.ones(1, device=device, requires_grad=grad)))
        assert re.findall(r"\w+", keys)[:0:-1] == list(ok.empty((1,), device=device).keys)
    order = "AutocastCUDA AutocastCPU AutogradCUDA AutogradCPU ADInplaceOrView Python BackendSelect"
    order = [*order.split(), "Meta", "PrivateUse1", "CUDA", "CPU"]
    parse, keys = torch._C._dispatch_key_parse, None
    for name in reversed(order):
        one = torch._C.DispatchKeySet(parse(name))
        # Autograd pairs with the highest backend bit, so those of the backends must go first.
        keys = one if keys is None or name == "AutogradCPU" else keys | one
        assert keys.highestPriorityTypeId() == parse(name)
    assert len(torch._C.DispatchKey.__members__) > 100
    included, excluded = torch._C._dispatch_tls_local_include_set(), excluded_keys(torch)
    assert re.findall(r"\w+", str(included))[1:] == ["BackendSelect", "ADInplaceOrView"]
    assert excluded and all(key.startswith("Autocast") for key in excluded)


def excluded_keys(torch):
    return re.findall(r"\w+", str(torch._C._dispatch_tls_local_exclude_set()))[1:]


def test_the_printed_rows_are_pytorchs(torch):
    header, *rows = printed(5, 'show("registered"').splitlines()
    labels = {"math kernel": "implicit", "default backend kernel": "explicit"}
    labels |= {"autograd kernel": "Autograd", "backend fallback": "fallback"}
    assert len(rows) == 6
    for row in rows:
        with torch.library._scoped_library("claims", "FRAGMENT") as library:
            library.define("f(Tensor x) -> Tensor")
            for key in row[:28].strip().split(" + "):
                library.impl("f", abs, {"implicit": IMPLICIT, "explicit": EXPLICIT}.get(key, key))
            entries = table(torch, "claims::f")
        for key, shown in zip(header.split()[1:], row[28:].split(), strict=True):
            rule = entries[key].rpartition("[")[2][:-1] if key in entries else None
            assert shown == (labels | {"kernel": key, None: "None"})[rule], (row, key)


def test_mixed_devices_missing_kernels_fallthroughs_and_ambiguity(torch, theirs):
    x = torch.ones(1)
    theirs.define("where(Tensor a, Tensor b) -> str")
    theirs.impl("where", lambda a, b: f"{a.device} {b.device}", "Meta")
    assert torch.ops.claims.where(x, x.to("meta")) == "cpu meta"
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        torch.ops.claims.where(x, x)
    for key in ("BackendSelect", "ADInplaceOrView", "AutocastCPU"):
        assert table(torch, "claims::where")[key].startswith("fallthrough")
    theirs.impl("where", max, IMPLICIT)
    theirs.impl("where", max, "FPGA")
    assert "ambiguous" in table(torch, "claims::where")["AutogradOther"]
    theirs.impl("where", max, "AutogradOther")
    assert table(torch, "claims::where")["AutogradOther"].endswith("[kernel]")


def test_a_layer_gets_no_fallthrough_keys_and_exclusion_wins(torch, theirs):
    seen, key = [], torch._C.DispatchKey.Python

    def layer(keys, x):
        seen.append(str(keys))
        return torch.ops.claims.f.default.redispatch(keys.remove(key), x)

    theirs.define("f(Tensor x) -> Tensor")
    theirs.impl("f", torch.library.fallthrough_kernel, "Autograd")
    theirs.impl("f", layer, "Python", with_keyset=True)
    theirs.impl("f", lambda x: result, "CPU")
    x, result = torch.ones(1), torch.zeros(1)
    with torch._C._IncludeDispatchKeyGuard(key):
        assert torch.ops.claims.f(x) is result
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            torch.ops.claims.f(x)
    assert seen == ["DispatchKeySet(CPU, Python)"]
    with pytest.raises(RuntimeError, match='global namespace "_"'):
        theirs.fallback(layer, "PrivateUse1")


def test_with_no_tensor_only_backend_select_finds_the_kernel(torch, theirs):
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    for name, arguments, args in [
        ("ramp", "int n, Device? device", (4, "cpu")),
        ("join", "Tensor[] parts", ([],)),
        ("pick", "Dict(str, Tensor) parts", ({"a": torch.ones(1)},)),
    ]:
        theirs.define(f"{name}({arguments}) -> str")
        theirs.impl(name, lambda *args: "found", "CPU")
        op = getattr(torch.ops.claims, name).default
        with pytest.raises(NotImplementedError, match="no tensor arguments"):
            op(*args)
        theirs.impl(name, lambda *args, op=op: op.redispatch(cpu, *args), "BackendSelect")
        assert op(*args) == "found"
    assert table(torch, "aten::zeros")["BackendSelect"].endswith("[kernel]")


def network(torch):
    rng, points = np.random.default_rng(0), np.linspace(-3, 3, 32, dtype=np.float32)
    shapes = [(1, 16), (16,), (16, 1)]
    weights = [torch.tensor(rng.normal(0, 0.5, s)).float().requires_grad_() for s in shapes]
    return torch.tensor(points[:, None]), torch.tensor(np.sin(points)), weights


def loss_of(x, y, w1, b1, w2):
    error = (x @ w1 + b1).tanh() @ w2 - y
    return (error * error).mean()


@pytest.mark.parametrize(
    ("source", "shape"),
    [("train(inputs, targets)", (32,)), ("train(inputs, column)", (32, 1)), ("NpuMemory", (32, 1))],
)
def test_the_saved_losses_are_pytorchs(torch, source, shape):
    (x, y, weights), losses = network(torch), []
    optimizer = torch.optim.SGD(weights, lr=0.05)
    for _ in range(401):
        loss = loss_of(x, y.view(shape), *weights)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(f"{loss.item():.3f}")
    assert " -> ".join(losses[::100]) in printed(6, source)
    assert (losses[-1] == f"{(y * y).mean():.3f}") == (shape == (32,))


def test_broadcast_gradients_and_saved_tensors(torch):
    a, b = torch.ones(2, 1, requires_grad=True), torch.ones(3, requires_grad=True)
    assert (a * b).grad_fn.name() == "MulBackward0"
    (a * b).sum().backward()
    assert f"{a.grad.tolist()} {b.grad.tolist()}\n" == printed(6, "(a * b).sum().backward()")
    (b + 1).mul_(2).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        b.exp().mul_(2).sum().backward()


def test_no_grad_keeps_the_autograd_key_and_inference_mode_does_not(torch, theirs):
    theirs.define("key(Tensor x) -> str")
    for key in ("CPU", "Autograd"):
        theirs.impl("key", lambda x, key=key: key, key)
    x = torch.ones(1)
    with torch.no_grad():
        assert torch.ops.claims.key(x) == "Autograd"
    with torch.inference_mode():
        assert torch.ops.claims.key(x) == "CPU"


def test_autocast_and_what_a_mode_sees(torch):
    x, _, (w1, b1, _) = network(torch)
    with torch.autocast("cpu"):
        assert "AutocastCPU" not in excluded_keys(torch)
        assert logged(torch, lambda: x @ w1) == ["_to_copy", "_to_copy", "mm"]
        assert logged(torch, lambda: x @ w1) == ["_to_copy", "mm"]  # the weight's cast is kept
        product = x @ w1
        shifted, squashed = product + b1, product.tanh()
    shifted.sum().backward(retain_graph=True)
    dtypes = " ".join(str(each.dtype) for each in (product, shifted, squashed, w1.grad))
    assert dtypes.replace("torch.", "") + "\n" == printed(6, "squashed =")
    assert {"tanh_backward", "mm"} <= set(logged(torch, squashed.sum().backward))


def test_autocast_casts_prod_up(torch):
    with torch.autocast("cpu"), ok.autocast():
        assert torch.ones(2, dtype=torch.bfloat16).prod().dtype == torch.float32
        assert ok.ops.aten.prod(ok.tensor([1, 1], "bfloat16")).dtype == "float32"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_branch_on_a_value_is_frozen_by_jit_trace_and_refused_by_newer_tools(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Magnitude(torch.nn.Module):
        def forward(self, x):
            return x * 1 if x.item() > 0 else -x

    example = torch.tensor(2.0)
    with pytest.warns(torch.jit.TracerWarning):
        frozen = torch.jit.trace(Magnitude(), example)
    assert frozen(torch.tensor(-5.0)).item() == -5
    with pytest.raises(RuntimeError, match="data-dependent"):
        make_fx(Magnitude())(example)
    with pytest.raises(RuntimeError, match="data-dependent"):
        torch.export.export(Magnitude(), (example,))


def test_the_flops_are_pytorchs(torch):
    from torch.utils.flop_counter import FlopCounterMode

    x, y, weights = network(torch)
    with FlopCounterMode(display=False) as forward:
        loss = loss_of(x, y.view(32, 1), *weights)
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    counts = f"forward {forward.get_total_flops()}, backward {backward.get_total_flops()}\n"
    assert counts == printed(6, "as forward")


def test_privateuse1_can_be_named(torch):
    """In a process of its own, since a name is given for good."""
    code = "import torch; torch.utils.rename_privateuse1_backend('npu'); torch.device('npu')"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
