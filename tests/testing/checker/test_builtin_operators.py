"""check_op checks every aten overload and accuses none, with an example or without."""

import network_examples
import numpy as np
import pytest

import opkit as ok
from opkit.dispatch.table import IMPLICIT
from opkit.testing import CheckError, check_op

pytestmark = pytest.mark.slow

aten = ok.ops.aten
RNG = np.random.default_rng(0)
NAMES = [name for name in dir(aten) if not (name.endswith("_") and name[:-1] in dir(aten))]
# These do drop NaN, or return a view that PyTorch's schema does not declare.
BY_DESIGN = dict.fromkeys(["fmax", "fmin", "nan_to_num", "nanmean", "nansum"], "NaN dropped")
BY_DESIGN |= dict.fromkeys(
    ["atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid", "type_as"],
    "undeclared alias",
)
BY_DESIGN |= dict.fromkeys(["dropout", "feature_dropout"], "undeclared alias")
# These update their running statistics, and this loss has the dtype of its target.
BY_DESIGN |= dict.fromkeys(["batch_norm", "native_batch_norm"], "input mutated")
BY_DESIGN["binary_cross_entropy_with_logits"] = "wrong promotion"
BY_DESIGN["bincount"] = "wrong promotion"  # it sums integer weights in float64
NEEDS_COMPLEX = {"view_as_real", "view_as_real_copy"}


def f(*shape):
    return RNG.uniform(0.5, 2, shape).astype("float32")


IMAGE, SMALL = f(2, 3, 4, 6), f(2, 3, 2, 3)
BATCH = IMAGE, f(3), f(3), f(3), f(3)
WINDOW = [2, 2], [2, 2], [0, 0]
STEPS = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
SIZES = [2, 3], [2, 3, 4, 6]
EXAMPLES = (
    {
        "_native_batch_norm_legit": [(*BATCH, True, 0.1, 1e-5), (*BATCH[:3], True, 0.1, 1e-5)],
        "_native_batch_norm_legit_functional": [(*BATCH, True, 0.1, 1e-5)],
        "_native_batch_norm_legit_no_training": [(*BATCH, 0.1, 1e-5)],
        "_upsample_bilinear2d_aa": [(IMAGE, None, False, [0.5, 1.5])],
        "_upsample_bilinear2d_aa_backward": [(SMALL, *SIZES, False)],
        "avg_pool2d_backward": [(SMALL, IMAGE, *WINDOW, False, True, None)],
        "convolution": [(IMAGE, f(5, 3, 2, 2), f(5), *STEPS)],
        "convolution_backward": [(f(2, 5, 3, 5), IMAGE, f(5, 3, 2, 2), [5], *STEPS, [True] * 3)],
        "embedding": [(f(4, 3), np.array([1, 3, 1, 0, 2]), 1, True)],
        "fill": [(f(2, 3), f())],
        "grid_sampler_2d": [(IMAGE, f(2, 5, 3, 2) - 1, 0, 0, False)],
        "index_put": [(f(4, 3), [np.array([1, 3, 1, 0, 2])], f(5, 3))],
        "max_pool2d_with_indices_backward": [
            (SMALL, IMAGE, *WINDOW, [1, 1], False, np.tile([[0, 2, 4], [12, 14, 16]], (2, 3, 1, 1)))
        ],
        "native_group_norm": [(f(2, 4, 3), f(4), f(4), 2, 4, 3, 2, 1e-5)],
        "native_layer_norm": [(f(2, 5), [5], f(5), f(5), 1e-5)],
        "repeat_interleave": [(np.array([2, 0, 3]),), (f(3, 2), np.array([2, 0, 3]), 0)],
        "select_scatter": [(f(4, 3), f(3), 0, 1)],
        "slice_scatter": [(f(5, 3), f(2, 3), 0, 1, 3)],
        "squeeze": [(f(2, 1, 3),)],
        "upsample_bilinear2d": [(IMAGE, None, False, [0.5, 1.5])],
        "upsample_bilinear2d_backward": [(SMALL, *SIZES, False)],
        "upsample_nearest2d": [(IMAGE, None, [0.5, 1.5])],
        "upsample_nearest2d_backward": [(SMALL, *SIZES)],
    }
    | network_examples.EXAMPLES
    | {
        "bernoulli": [(f(2, 3), f(3) / 2), (f(2, 3) / 2,)],
        "bincount": [(np.array([2, 0, 2]), f(3))],
        "empty_permuted": [([2, 3], [1, 0])],
        "index_fill": [(f(4, 3), 0, np.array([1, 3]), f())],
        "masked_fill": [(f(2, 3), f(2, 3) > 1, f())],
        "multinomial": [(f(2, 5), 2)],
        "normal": [(f(2, 3), f(2, 3)), (f(2, 3), 0.5), (0.5, f(2, 3)), (0.5, 2.0, [2, 3])],
        "randint": [(1, 5, [2, 3])],
        "randint_like": [(f(2, 3), 1, 5)],
        "scatter_reduce": [(f(4, 3), 0, np.array([[1, 3, 1], [1, 0, 2]]), f(2, 3), "amax")],
        "to": [(f(2, 3), "cpu", "float64")],
        **{name: [(f(2, 3, 4), [0, 1], [2, 0])] for name in ("movedim", "moveaxis")},
        **{name: [(f(), f(), 4), (f(), 2, 4), (0, f(), 4)] for name in ("linspace", "logspace")},
    }
    | {
        f"{kind}_pad{rank}d_backward": [(f(2, *[5] * rank), f(2, *[3] * rank), [1, 1] * rank)]
        for kind in ("reflection", "replication")
        for rank in (1, 2, 3)
    }
)


@pytest.mark.parametrize("name", BY_DESIGN)
def test_what_pytorch_defines_against_the_rules_is_found(name):
    with pytest.raises(CheckError, match=BY_DESIGN[name]):
        check_op(getattr(aten, name), examples=EXAMPLES.get(name))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in BY_DESIGN])
@ok.kernel_library("portable")
def test_no_false_alarm(name):
    packet, checked = getattr(aten, name), set()
    # To save time, a composite gets three dtypes. The operators that it calls get all ten.
    is_composite = all(
        getattr(packet, each).table()["CPU"].source == IMPLICIT for each in dir(packet)
    )
    dtypes = ["float32", "float64", "int64"] if is_composite else None
    try:
        checked |= set(check_op(packet, dtypes=dtypes).names)
    except ok.InvalidValueError as error:
        assert "needs an example" in str(error)
    if name in EXAMPLES:
        checked |= set(check_op(packet, examples=EXAMPLES[name], dtypes=dtypes).names)
    packets = [getattr(aten, each) for each in (name, f"{name}_") if hasattr(aten, each)]
    overloads = {getattr(each, overload).name for each in packets for overload in dir(each)}
    assert checked == (set() if name in NEEDS_COMPLEX else overloads)


@pytest.mark.parametrize("name", ["exp", "amax", "_softmax"])
def test_no_false_alarm_on_the_compiled_kernels(name):
    report = check_op(getattr(aten, name).default, dtypes=["float32"])
    assert report.ran == ("the portable kernel", "the optimized kernel", "the CUDA kernel")
