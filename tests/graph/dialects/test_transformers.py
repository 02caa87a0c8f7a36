"""Architectures from `transformers`, with one layer and random weights, against PyTorch."""

import warnings
from functools import partial

import numpy as np
import pytest
from optional_packages import oracle

from opkit import graph

pytestmark = pytest.mark.slow

ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VOCABULARY = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = ENCODER | VOCABULARY
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
IMAGE = ENCODER | {"image_size": 16, "patch_size": 4}
WHISPER = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}

# Each input's dtype and lengths. A name is a dynamic length.
TOKENS = {"input_ids": ("long", "batch", "seq"), "attention_mask": ("mask", "batch", "seq")}
PAIRS = TOKENS | {"decoder_input_ids": ("long", "batch", "target")}
PIXELS = {"pixel_values": ("float", "batch", 3, 16, 16)}
ANY_PIXELS = {"pixel_values": ("float", "batch", 3, "height", "width")}
MELS = {"input_features": ("float", "batch", 8, 20), "decoder_input_ids": ("long", "batch", "seq")}
SOUND = {"input_values": ("float", "batch", "samples")}

EXPORTED = {"batch": 2, "seq": 7, "target": 5, "height": 24, "width": 32, "samples": 200}
OTHERS = [
    {"batch": 3, "seq": 12, "target": 3, "height": 40, "width": 20, "samples": 333},
    {"batch": 1, "seq": 5, "target": 9, "height": 20, "width": 28, "samples": 150},
]

MODELS = {
    "LlamaForCausalLM": (DECODER, TOKENS),
    "GPT2LMHeadModel": (TEXT, TOKENS),
    "Qwen3ForCausalLM": (DECODER, TOKENS),
    "Gemma3ForCausalLM": (DECODER | {"sliding_window": 4}, TOKENS),
    "MixtralForCausalLM": (DECODER | {"num_local_experts": 4}, TOKENS),
    "BertModel": (TEXT, TOKENS),
    "ModernBertModel": (TEXT | {"cls_token_id": 1, "sep_token_id": 2}, TOKENS),
    "T5Model": ({"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}, PAIRS),
    "ViTModel": (IMAGE, PIXELS),
    "ConvNextModel": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, ANY_PIXELS),
    "Dinov2Model": (IMAGE, ANY_PIXELS),
    "SwinModel": (
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
        | {"depths": [2], "num_heads": [2]},  # the second block shifts its windows
        PIXELS,
    ),
    "WhisperModel": (WHISPER | VOCABULARY, MELS),
    "Wav2Vec2Model": (
        ENCODER
        | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
        SOUND,
    ),
}


@pytest.fixture(scope="module")
def transformers(torch):
    with warnings.catch_warnings(action="ignore"):
        return oracle("transformers")


@pytest.fixture(autouse=True)
def without_their_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(torch|transformers|copyreg|contextlib)\b")
        yield


def build(torch, transformers, name, options):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**options)).eval().requires_grad_(False)
    for weight in model.parameters():  # as initialized, many are 0 or too small to show a mistake
        weight.add_(torch.randn_like(weight) / 8)
    return model


def make_inputs(torch, inputs, sizes):
    def make(kind, *dims):
        shape = [sizes.get(dim, dim) for dim in dims]
        if kind == "mask":  # each row has more padding than the one before
            return (torch.arange(shape[1]) < shape[1] - torch.arange(shape[0])[:, None]).long()
        return torch.randint(3, 64, shape) if kind == "long" else torch.randn(shape)

    return {name: make(*description) for name, description in inputs.items()}


def assert_close(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-4, strict=True)


def check(torch, model, inputs):
    dynamic = {
        name: {axis: torch.export.Dim.AUTO for axis, dim in enumerate(dims) if dim in EXPORTED}
        for name, (_, *dims) in inputs.items()
    }
    for config in (each.config for each in model.modules() if hasattr(each, "config")):
        config.use_cache = False
    examples = make_inputs(torch, inputs, EXPORTED)
    g = graph.from_torch(torch.export.export(model, (), examples, dynamic_shapes=dynamic))
    report, compiled = graph.infer(g), graph.compile(g)
    assert report.unknowns == []
    for sizes in OTHERS:
        feed = make_inputs(torch, inputs, sizes)
        wanted = torch.utils._pytree.tree_leaves(model(**feed))
        named = {
            str(dim): length
            for pull in g.pulls
            for dim, length in zip(graph.shape_get(pull).dims, feed[pull.name].shape, strict=True)
        }
        assert all(graph.at(report.conditions, **named))
        shapes = [graph.at(graph.shape_get(push), **named) for push in g.pushes]
        assert shapes == [each.shape for each in wanted]
        assert_close(graph.run(g, feed), wanted)
        assert_close(compiled(feed), wanted)
    return report, compiled.program(feed)


@pytest.mark.parametrize("name", MODELS)
def test_at_other_sizes_than_the_exported_one(torch, transformers, name):
    options, inputs = MODELS[name]
    check(torch, build(torch, transformers, name, options), inputs)


def test_decoding_with_a_static_cache(torch, transformers):
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model = build(torch, transformers, "LlamaForCausalLM", DECODER)
    model.generation_config.cache_implementation = "static"
    cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=16)
    ids, positions = torch.randint(3, 64, (1, 9)), torch.arange(9)
    seq = torch.export.Dim("seq", max=15)
    program = torch.export.export(
        cached,
        (),
        {"input_ids": ids[:, :3].clone(), "cache_position": positions[:3].clone()},
        dynamic_shapes={"input_ids": {1: seq}, "cache_position": {0: seq}},
    )
    g = graph.from_torch(program)
    assert graph.infer(g).unknowns == []
    assert str(graph.shape_get(g.pushes[0])) == "float32[1, seq, 64]"
    wanted = model(ids, use_cache=False).logits
    for run in (graph.compile(g), partial(graph.run, g)):
        for step in (slice(0, 5), slice(5, 6), slice(6, 7), slice(7, 9)):
            found = run({"input_ids": ids[:, step], "cache_position": positions[step]})
            assert_close(found, [wanted[:, step]])
    assert not cached.key_cache_0.any()
