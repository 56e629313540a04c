import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.models.diffllama.modeling_diffllama import (
    DiffLlamaAttention,
    DiffLlamaRotaryEmbedding,
)
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from satlab.model.context import make_context
from satlab.model.loss import summed_loss
from tests.helpers import newer, random_tokens, scrambled_model

CONFIG = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "head_dim": 8,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "attn_implementation": "eager",
}
RENAMES = {
    "embedding": "embed_tokens.weight",
    "blocks": "layers",
    "mixer_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "mixer": "self_attn",
    "ffn": "mlp",
    "out": "o_proj",
    **{name: f"{name}_proj" for name in ("q", "k", "v", "gate", "up", "down")},
}


def their_name(name):
    return ".".join(["model", *(RENAMES.get(part, part) for part in name.split("."))])


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
@pytest.mark.parametrize(("family", "qk_norm"), [("Qwen3", True), ("Llama", False)])
def test_vanilla_gives_the_logits_and_gradients_of_transformers(family, qk_norm, kv_heads):
    ours = scrambled_model(f"arch.qk_norm={qk_norm} size.kv_heads={kv_heads}", dtype=torch.float32)
    config = getattr(transformers, f"{family}Config")(**CONFIG, num_key_value_heads=kv_heads)
    theirs = getattr(transformers, f"{family}ForCausalLM")(config)
    weights = {their_name(name): weight for name, weight in ours.state_dict().items()}
    theirs.load_state_dict(weights | {"lm_head.weight": ours.embedding})
    tokens = random_tokens(3, 40)

    expected = theirs(tokens, labels=tokens)
    expected.loss.backward()
    sums = summed_loss(ours.hidden_states(tokens[:, :-1]), ours.embedding, tokens[:, 1:])
    (sums.objective / tokens[:, 1:].numel()).backward()

    assert_close(ours(tokens), expected.logits, rtol=0, atol=1e-5)
    assert_close(
        {their_name(name): parameter.grad for name, parameter in ours.named_parameters()},
        {name: parameter.grad for name, parameter in theirs.named_parameters()},
        rtol=0,
        atol=1e-5,
    )


def one_layer(mixer, overrides, layer=0):
    """Our mixer, an input, and our output for it."""
    model = scrambled_model(
        f"arch.mixers={mixer} arch.qk_norm=false", overrides, dtype=torch.float32
    )
    x = torch.randn(2, 150, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours = model.blocks[layer].mixer
    return ours, x, ours(x, make_context(model.spec, x, 0, None), None, None)[0]


def assert_same_output_and_gradient(ours, theirs, x):
    assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)]
    assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_mamba2_equals_transformers_layer():
    ours, x, output = one_layer("mamba2", "arch.mamba2.state=12")
    config = transformers.Mamba2Config(
        hidden_size=32, num_heads=8, head_dim=8, state_size=12, n_groups=1, expand=2,
        conv_kernel=4, chunk_size=40, layer_norm_epsilon=1e-6, num_hidden_layers=1,
    )  # fmt: skip
    theirs = Mamba2Mixer(config, layer_idx=0)
    names = {"proj": "in_proj", "conv": "conv1d", "out": "out_proj"}
    theirs.load_state_dict(
        {
            ".".join(names.get(p, p) for p in name.split(".")): w
            for name, w in ours.state_dict().items()
        }
    )
    assert_same_output_and_gradient(output, theirs(x), x)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_gated_delta_equals_qwens_layer(kv_heads):
    # This module loads fla-core if it is there, which would slow the collection of every test.
    layer = newer("transformers.models.qwen3_5.modeling_qwen3_5", "Qwen3_5GatedDeltaNet")

    ours, x, output = one_layer("gated_delta", f"size.kv_heads={kv_heads}")
    config = transformers.Qwen3_5TextConfig(
        hidden_size=32, linear_num_value_heads=4, linear_num_key_heads=kv_heads,
        linear_key_head_dim=8, linear_value_head_dim=8, linear_conv_kernel_dim=4,
        rms_norm_eps=1e-6, num_hidden_layers=1,
    )  # fmt: skip
    theirs = layer(config, layer_idx=0)

    def renamed(tensors):
        rows = tensors.pop("proj.weight").split([16 * kv_heads + 32, 32, 4, 4])
        parts = zip(("qkv", "z", "b", "a"), rows, strict=True)
        names = {"conv.weight": "conv1d.weight", "out.weight": "out_proj.weight"}
        others = {names.get(name, name): tensor for name, tensor in tensors.items()}
        return others | {f"in_proj_{name}.weight": part for name, part in parts}

    def gradients(layer, y):
        names, weights = zip(*layer.named_parameters(), strict=True)
        found = torch.autograd.grad(y.square().sum(), weights, retain_graph=True)
        return dict(zip(names, found, strict=True))

    theirs.load_state_dict(renamed(ours.state_dict()))
    expected = theirs(x)
    assert_close(
        renamed(gradients(ours, output)), gradients(theirs, expected), rtol=1e-3, atol=1e-4
    )
    assert_same_output_and_gradient(output, expected, x)


def test_sliding_gives_the_logits_of_mistral():
    ours = scrambled_model(
        "arch.mixers=sliding arch.window=7 arch.qk_norm=false", dtype=torch.float32
    )
    theirs = transformers.MistralForCausalLM(
        transformers.MistralConfig(**CONFIG, num_key_value_heads=2, sliding_window=7)
    )
    weights = {their_name(name): weight for name, weight in ours.state_dict().items()}
    theirs.load_state_dict(weights | {"lm_head.weight": ours.embedding})
    tokens = random_tokens(2, 100)
    assert_close(ours(tokens), theirs(tokens).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("layer", [0, 2])
def test_differential_equals_diffllamas_layer(kv_heads, layer):
    ours, x, output = one_layer("differential", f"size.kv_heads={kv_heads}", layer)
    halved = {"num_attention_heads": 8, "num_key_value_heads": 2 * kv_heads, "head_dim": 4}
    config = transformers.DiffLlamaConfig(**CONFIG | halved)
    theirs = DiffLlamaAttention(config, layer_idx=layer)

    def regrouped(weight):
        """Our heads keep their halves together. DiffLlama lists all first halves, then the rest."""
        return weight.unflatten(0, (-1, 2, 4)).transpose(0, 1).flatten(0, 2)

    theirs.load_state_dict(
        {f"{name}_proj.weight": regrouped(getattr(ours, name).weight) for name in "qkv"}
        | {"o_proj.weight": ours.out.weight}
        | {"lambda_q1": ours.a1, "lambda_k1": ours.b1, "lambda_q2": ours.a2, "lambda_k2": ours.b2}
    )
    rope = DiffLlamaRotaryEmbedding(config)(x, torch.arange(150)[None])
    causal = torch.full((1, 1, 150, 150), -torch.inf).triu(1)
    assert_same_output_and_gradient(output, theirs(x, rope, attention_mask=causal)[0], x)
