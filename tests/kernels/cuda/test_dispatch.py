"""Which operators have a CUDA kernel, what the others do, and whole programs on a device."""

import numpy as np
import pytest
from oracle import aten_operators

import opkit as ok
from opkit import graph, kernels
from opkit.course.networks import network
from opkit.kernels.patterns.pointwise import Pointwise
from opkit.testing import assert_close

aten = ok.ops.aten


def libraries(trace):
    return {call.library for call in trace} - {None}


def test_every_pointwise_operator_has_a_kernel_and_every_definition_an_entry():
    for op in aten_operators():
        source = op.table()["CUDA"].source
        assert source is not None, op.name
        if isinstance(op.definition, Pointwise):
            assert source == "CUDA", op.name


def test_explain_and_trace_name_the_library(cuda_device):
    x = ok.tensor([1.0, 2.0], device=cuda_device)
    assert ok.explain(aten.exp, x).library == "CUDA"
    assert ok.explain(aten.zeros, [2], device=cuda_device).library == "CUDA"
    assert ok.explain(aten._to_copy, x, dtype="half").library == "CUDA"
    assert "host" in ok.explain(aten._to_copy, ok.tensor([1]), device=cuda_device).library_why
    with ok.trace() as trace:
        x.exp()
    assert (trace[-1].key, trace[-1].library) == ("CUDA", "CUDA")


def test_the_fallback_shows_in_the_table_explain_and_trace(cuda_device):
    x = ok.tensor([1.0, 2.0], device=cuda_device)
    assert aten.cumsum.default.table()["CUDA"].source == "fallback"
    explanation = ok.explain(aten.cumsum, x, 0)
    assert (explanation.library, explanation.path[-1].source) == ("CPU fallback", "fallback")
    assert "'dim' must be" in ok.explain(aten.cumsum, x, 3).error
    with ok.trace() as trace:
        found = aten.cumsum(x, 0)
    assert "CUDA [fallback]" in repr(trace)
    assert trace[-1].key == "CPU"
    assert (found.device, found.tolist()) == (cuda_device, [1, 3])


def test_only_definitions_fall_back_and_a_users_fallback_outranks_ours(lib):
    plain = lib.define("plain(Tensor x) -> Tensor")
    lib.impl("plain", lambda x: x, "CPU")
    derived = kernels.pointwise(lib, "derived(Tensor self) -> Tensor", kernels.PROMOTE, np.negative)
    x = ok.tensor([1.0], device="sim")
    assert (plain.table()["CUDA"].source, derived.table()["CUDA"].source) == (None, "fallback")
    with pytest.raises(ok.UnsupportedError, match="needs a kernel for CUDA"):
        plain(x)
    theirs = lib.fallback(lambda op, keys, stack: stack[0], "CUDA")
    assert plain(x) is derived(x) is aten.cumsum(x, 0) is x
    assert ok.explain(derived, x).library is None
    theirs.remove()
    assert derived(x).tolist() == [-1]


def test_the_fallback_neither_trips_over_gaps_nor_fills_them():
    memory = ok.empty(6, device="sim")
    memory[::2].copy_(ok.tensor([1.0, 2.0, 3.0]))
    aten.cumsum_(memory[::2], 0)
    assert memory[::2].clone().tolist() == [1, 3, 6]
    with pytest.raises(ok.cuda.KernelFault) as caught:
        memory.clone()
    assert caught.value.kind == "uninitialised"


def test_a_users_c_expression_is_a_cuda_kernel(lib, cuda_device):
    op = kernels.pointwise(
        lib,
        "lift(Tensor self, Scalar? float=None) -> Tensor",
        kernels.INT_TO_FLOAT,
        numpy=lambda x, by: np.abs(x) + (0 if by is None else by),
        c="ok::abs(self) + float",
    )
    x = ok.tensor([-1, 2], device=cuda_device)
    for arguments, library, expected in [((x, 2), "CUDA", [3, 4]), ((x,), "CPU fallback", [1, 2])]:
        with ok.trace() as trace:
            assert op(*arguments).tolist() == expected
        assert library in libraries(trace)
        assert ok.explain(op, *arguments).library == library


def test_an_expression_that_does_not_compile_leaves_out_alone(lib, cuda_device):
    kernels.pointwise(lib, "bad(Tensor self) -> Tensor", kernels.PROMOTE, np.abs, "nothing(self)")
    out = ok.tensor([7.0], device=cuda_device)
    with pytest.raises(ok.CompileError, match=r"(?s)demo::bad.*return nothing\(self\)"):
        ok.ops.demo.bad.out(ok.tensor([1.0, 2.0], device=cuda_device), out=out)
    assert out.tolist() == [7]


def test_a_users_definition_names_its_kernel(lib, cuda_device):
    source = """__global__ void reverse(const float* x, float* y, int n) {
        y[threadIdx.x] = x[n - 1 - threadIdx.x];
    }"""
    kernel = ok.cuda.Kernel(source, "reverse")
    kernels.general(
        lib,
        "reverse(Tensor self) -> Tensor",
        kernels.same(),
        lambda self: self.lens,
        in_place=True,
        cuda=lambda self, out: kernel.launch(1, len(out), self.contiguous(), out, len(out)),
    )(lambda self: self[::-1])
    x = ok.tensor([1.0, 2.0, 3.0], device=cuda_device)
    assert ok.ops.demo.reverse(x).tolist() == ok.ops.demo.reverse_(x).tolist() == [3, 2, 1]


def test_another_device_on_the_cuda_key_falls_back_and_does_not_mix(lib):
    lib.device("card", "CUDA")
    x = ok.tensor([1.0], device="card")
    assert (x + x).tolist() == [2]
    assert "cannot run CUDA source" in ok.explain(aten.exp, x).library_why
    with pytest.raises(ok.DeviceError, match="must be on 'card'"):
        x + ok.tensor(1.0, device="sim")


def test_gradients_flow_through_kernels_and_fallbacks(cuda_device):
    def gradients(device):
        random = np.random.default_rng(0)
        shapes = (2, 2, 6, 6), (3, 2, 3, 3), (12, 4)
        leaves = [ok.tensor(random.normal(size=s), "float32", requires_grad=True) for s in shapes]
        image, filters, weight = (leaf.to(device) for leaf in leaves)
        found = aten.convolution(image, filters, None, [1], [0], [1], False, [0], 1).relu()
        found = aten.max_pool2d_with_indices(found, [2])[0].reshape(2, 12) @ weight
        return ok.grad(aten._log_softmax(found * 0.1, 1, False).sum(), leaves)

    for found, expected in zip(gradients(cuda_device), gradients("cpu"), strict=True):
        assert_close(found, expected, rtol=1e-5, atol=1e-5)


def test_squeezenet_needs_no_fallback_and_agrees_with_the_cpu(cuda_device):
    model = network("squeezenet")
    name, shape = graph.from_onnx(model).pulls[0].name, (1, 3, 35, 35)
    small = graph.from_onnx(model, input_shapes={name: shape})
    image = np.random.default_rng(0).random(shape, np.float32)
    with ok.trace() as trace:
        (found,) = graph.run(small, {name: image}, device=cuda_device)
    assert not [call for call in trace if call.key == "CUDA" and call.entry.source == "fallback"]
    assert libraries(call for call in trace if call.op != "aten::_to_copy") == {"CUDA"}
    assert found.device == cuda_device
    assert_close(found.to("cpu"), graph.run(small, {name: image})[0], rtol=1e-4, atol=0)
