"""What lessons 04 to 10 say of PyTorch, asked of PyTorch."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest

import opkit as ok
from opkit.course import notebooks
from opkit.course.lessons.lesson05 import serves

pytestmark = pytest.mark.slow

IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
LESSONS = range(4, 11)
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


def test_the_pytorch_examples_run(torch, tmp_path):
    """In a process of their own, since their registrations are for good."""
    for number in LESSONS:
        (example,) = re.findall(r"```python\n(.*?)```", prose(number), re.DOTALL)
        (tmp_path / f"example{number}.py").write_text(example, encoding="utf-8")
    code = "; ".join(f"import example{number}" for number in LESSONS)
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("number", LESSONS)
def test_each_cpp_name_is_in_its_header(torch, number):
    rows = re.findall(r"\| `(\w+)` \| `(\S+\.h)` \|", prose(number))
    assert len(rows) >= 2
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


def test_the_schemas_shown_are_pytorchs(torch):
    for line in printed(4, '"functional"').splitlines():
        schema = line[12:]
        name, _, overload = schema[len("aten::") : schema.index("(")].partition(".")
        assert str(getattr(getattr(torch.ops.aten, name), overload or "default")._schema) == schema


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


def test_the_rules_of_a_row_are_pytorchs(torch):
    labels = {"math kernel": IMPLICIT, "default backend kernel": EXPLICIT, None: None}
    labels |= {"autograd kernel": "Autograd", "backend fallback": "fallback"}
    keys = ["CPU", "Autograd", IMPLICIT, EXPLICIT]
    for registered in (each for n in range(1, 5) for each in itertools.combinations(keys, n)):
        with torch.library._scoped_library("claims", "FRAGMENT") as library:
            library.define("f(Tensor x) -> Tensor")
            for key in registered:
                library.impl("f", abs, key)
            entries = table(torch, "claims::f")
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            rule = entries[key].rpartition("[")[2][:-1] if key in entries else None
            assert serves(key, registered) == (labels | {"kernel": key})[rule], (registered, key)


def test_mixed_devices_missing_kernels_and_fallthroughs(torch, theirs):
    x = torch.ones(1)
    theirs.define("where(Tensor a, Tensor b) -> str")
    theirs.impl("where", lambda a, b: f"{a.device} {b.device}", "Meta")
    assert torch.ops.claims.where(x, x.to("meta")) == "cpu meta"
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        torch.ops.claims.where(x, x)
    for key in ("BackendSelect", "ADInplaceOrView", "AutocastCPU"):
        assert table(torch, "claims::where")[key].startswith("fallthrough")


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
    ("number", "source", "shape", "steps"),
    [
        (7, "train(inputs, targets)", (32,), 400),
        (7, "train(inputs, column)", (32, 1), 400),
        (10, "with npu(counted)", (32, 1), 100),
    ],
)
def test_the_saved_losses_are_pytorchs(torch, number, source, shape, steps):
    (x, y, weights), losses = network(torch), []
    optimizer = torch.optim.SGD(weights, lr=0.05)
    for _ in range(steps + 1):
        loss = loss_of(x, y.view(shape), *weights)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(f"{loss.item():.3f}")
    assert " -> ".join(losses[:: steps // 4]) in printed(number, source)
    assert (losses[-1] == f"{(y * y).mean():.3f}") == (shape == (32,))


def test_broadcast_gradients_and_saved_tensors(torch):
    a, b = torch.ones(2, 1, requires_grad=True), torch.ones(3, requires_grad=True)
    assert (a * b).grad_fn.name() == "MulBackward0"
    (a * b).sum().backward()
    assert f"{a.grad.tolist()} {b.grad.tolist()}\n" == printed(7, "(a * b).sum().backward()")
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
    dtypes = [each.dtype for each in (product, squashed, shifted, w1.grad)]
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32, torch.float32]
    assert {"tanh_backward", "mm"} <= set(logged(torch, squashed.sum().backward))


def test_autocast_casts_prod_up(torch):
    with torch.autocast("cpu"), ok.autocast():
        assert torch.ones(2, dtype=torch.bfloat16).prod().dtype == torch.float32
        assert ok.ops.aten.prod(ok.tensor([1, 1], "bfloat16")).dtype == "float32"


def test_the_variance_under_autocast_is_pytorchs(torch):
    x = torch.tensor([[1000.0], [1001.0], [1002.0], [1003.0]])
    with torch.autocast("cpu"):
        variance = (x.t() @ x).sum() / 4 - x.mean() * x.mean()
    assert f"with autocast: {variance.item()}\n" in printed(8, "def variance")


def test_float16_is_a_gpus_default_and_the_scaler_halves_after_an_overflow(torch):
    assert torch.get_autocast_dtype("cuda") == torch.float16
    assert torch.amp.GradScaler("cpu").get_backoff_factor() == 0.5


def test_a_distance_of_zero_has_a_nan_gradient(torch):
    gap = torch.zeros(2, requires_grad=True)
    (gap * gap).sum().sqrt().backward()
    assert f"gradient: {gap.grad.tolist()}" in printed(9, "def distance")


def test_the_flops_are_pytorchs(torch):
    from torch.utils.flop_counter import FlopCounterMode

    batch = torch.empty(1000, 100_000, device="meta")
    w1, w2 = (torch.empty(100_000, 100_000, device="meta", requires_grad=True) for _ in range(2))
    with FlopCounterMode(display=False) as forward:
        loss = ((batch @ w1).tanh() @ w2).sum()
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    counts = forward.get_total_flops(), backward.get_total_flops()
    assert "forward {:.0e}, backward {:.0e}\n".format(*counts) == printed(9, "as forward")
