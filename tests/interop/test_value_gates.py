import copy
import gc
import pickle
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from satlab import SatlabError
from satlab.interop import add_value_gates, load_gated_model

ROOT = Path(__file__).parents[2]
HEADS = 2
TOKENS = torch.tensor([[5, 9, 3, 7, 4, 8], [6, 2, 11, 10, 3, 12]])
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
SHAPES = {
    "bert": {"intermediate_size": 8, "initializer_range": 0.5},
    "gpt2": {"initializer_range": 0.5},
    "t5": {"d_kv": 3, "d_ff": 8, "num_layers": 3, "decoder_start_token_id": 0},
}
MAIN_CLASSES = ["BertForMaskedLM", "GPT2LMHeadModel", "T5ForConditionalGeneration"]
each_family = pytest.mark.parametrize("name", MAIN_CLASSES)
assert_same = partial(assert_close, rtol=0, atol=0)
assert_near = partial(assert_close, rtol=0, atol=1e-9)


def plain(name, **options):
    model_class = getattr(transformers, name)
    family = model_class.config_class.model_type
    shape = {"hidden_size": 8, "num_attention_heads": HEADS, "num_hidden_layers": 3}
    tokens = {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
    torch.manual_seed(0)
    config = model_class.config_class(**shape | tokens | SHAPES[family] | options)
    return model_class(config).double().eval()


def gates_of(model):
    return {name: weight for name, weight in model.named_parameters() if "value_gate" in name}


def opened(name, **options):
    model = add_value_gates(plain(name, **options))
    for weight in gates_of(model).values():
        torch.nn.init.normal_(weight, std=0.5)
    return model


def output_of(model, tokens=TOKENS):
    has_decoder = any(name.endswith("decoder.block") for name, _ in model.named_modules())
    target = {"decoder_input_ids": tokens} if has_decoder else {}
    return model(tokens, attention_mask=MASK, **target)[0]


def gradients_of(model, loss, **options):
    model.zero_grad()
    loss.backward(**options)
    return {name: w.grad for name, w in model.named_parameters() if w.grad is not None}


def gate_naively(model, gates):
    """Replace each self-attention of a model without gates by a loop over its heads."""
    first_values = {}

    def attend(path, attention, x, *_, **kwargs):
        family, stack = model.config.model_type, path.split(".")[0]
        if family == "bert":
            q, k, v = attention.query(x), attention.key(x), attention.value(x)
        elif family == "gpt2":
            q, k, v = attention.c_attn(x).chunk(3, -1)
        else:
            q, k, v = attention.q(x), attention.k(x), attention.v(x)
        time, size = x.shape[1], v.shape[-1] // HEADS
        visible = torch.ones(2, time, time, dtype=torch.bool)
        if family == "gpt2" or stack == "decoder":
            visible = visible.tril()
        if stack != "decoder":
            visible = visible & MASK.bool()[:, None]
        bias = kwargs.get("position_bias")
        if family == "t5" and bias is None:
            bias = attention.compute_bias(time, time)
        if attention.layer_idx == 0:
            first_values[stack] = v
        heads = []
        for head in range(HEADS):
            part = slice(head * size, (head + 1) * size)
            values = v[..., part]
            if attention.layer_idx > 0:
                gate = (x @ gates[f"{path}.value_gate.weight"][head]).clamp(min=0)
                values = values + gate[..., None] * first_values[stack][..., part]
            scores = q[..., part] @ k[..., part].mT
            scores = scores + bias[:, head] if family == "t5" else scores / size**0.5
            heads.append(scores.masked_fill(~visible, -torch.inf).softmax(-1) @ values)
        mixed = torch.cat(heads, -1)
        if family == "t5":
            return attention.o(mixed), bias, None
        return attention.c_proj(mixed) if family == "gpt2" else mixed, None

    for path, module in model.named_modules():
        if path.endswith((".attention.self", ".attn", ".SelfAttention")):
            module.forward = partial(attend, path, module)
    return model


@pytest.mark.parametrize(
    "name",
    [
        *MAIN_CLASSES, "BertModel", "BertForSequenceClassification", "GPT2Model", "T5Model",
        "GPT2ForTokenClassification", "T5EncoderModel", "T5ForSequenceClassification",
    ],
)  # fmt: skip
def test_the_model_starts_as_the_same_function_and_every_gate_gets_a_gradient(name):
    model = plain(name)
    before = output_of(model)
    assert add_value_gates(model) is model
    after = output_of(model)
    assert_same(after, before)
    gradients = gradients_of(model, after.sin().sum())
    assert len(gates_of(model)) == (4 if "T5" in name and "Encoder" not in name else 2)
    assert all(gradients[gate].any() for gate in gates_of(model))


@each_family
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_open_gates_agree_with_a_naive_attention(name, attention):
    model = opened(name, attn_implementation=attention)
    assert model.config._attn_implementation == attention
    gates = {key: w.detach().clone().requires_grad_() for key, w in gates_of(model).items()}
    naive = gate_naively(plain(name, attn_implementation=attention), gates)
    output, expected = output_of(model), output_of(naive)
    assert_near(output, expected)
    assert (output - output_of(plain(name))).abs().max() > 0.01
    expected_gradients = gradients_of(naive, expected.sin().sum())
    expected_gradients |= {key: weight.grad for key, weight in gates.items()}
    assert_near(gradients_of(model, output.sin().sum()), expected_gradients)


@each_family
def test_gates_take_the_models_dtype_and_device(name):
    model = add_value_gates(plain(name).to("meta", torch.bfloat16))
    assert {(w.device.type, w.dtype) for w in gates_of(model).values()} == {
        ("meta", torch.bfloat16)
    }


@pytest.mark.parametrize("name", ["BertLMHeadModel", *MAIN_CLASSES[1:]])
@pytest.mark.parametrize("beams", [1, 3])
def test_the_cache_changes_no_generation(name, beams):
    model = opened(name, **({"is_decoder": True} if "Bert" in name else {}))
    cached, uncached = (
        model.generate(
            TOKENS, attention_mask=MASK.flip(1), num_beams=beams, use_cache=use_cache,
            min_new_tokens=4, max_new_tokens=4, output_logits=True, return_dict_in_generate=True,
        )
        for use_cache in (True, False)
    )  # fmt: skip
    assert_same(cached.sequences, uncached.sequences)
    assert_close(cached.logits, uncached.logits)


@each_family
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("spared_layer", [None, 0, 1])
def test_checkpointing_changes_no_gradient_of_two_passes(name, reentrant, spared_layer):
    def loss_of(model):
        torch.manual_seed(1)
        return output_of(model).sin().sum() + output_of(model, TOKENS.flip(1)).cos().sum()

    model = opened(name).train()
    expected = gradients_of(model, loss_of(model))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for path, module in model.named_modules():
        if path.endswith(f".{spared_layer}"):
            module.gradient_checkpointing = False
    loss = loss_of(model)
    assert_near(gradients_of(model, loss, retain_graph=True), expected)
    assert_near(gradients_of(model, loss), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_checkpointed_pass_without_a_backward_is_freed():
    model, inputs = opened("GPT2Model").train(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.h[0].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
    output_of(model)
    gc.collect()
    assert inputs[0]() is None


def test_an_adapter_around_the_value_projection_counts_as_part_of_it():
    adapted, merged = opened("BertModel"), opened("BertModel")
    doubling = torch.nn.Linear(8, 8, bias=False, dtype=torch.float64)
    doubling.weight.data = 2 * torch.eye(8, dtype=torch.float64)
    for wrapped, layer in zip(adapted.encoder.layer, merged.encoder.layer, strict=True):
        wrapped.attention.self.value = torch.nn.Sequential(wrapped.attention.self.value, doubling)
        for weight in layer.attention.self.value.parameters():
            weight.data *= 2
    assert_near(output_of(adapted), output_of(merged))


@each_family
def test_copies_are_equal_and_independent(name):
    model = opened(name)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), add_value_gates(plain(name))]
    copies[-1].load_state_dict(model.state_dict())
    expected = output_of(model)
    for weight in gates_of(model).values():
        torch.nn.init.zeros_(weight)
    assert_same(output_of(model), output_of(plain(name)))
    for other in copies:
        assert_same(output_of(other), expected)


@each_family
def test_a_saved_model_reloads_with_its_gates_or_not_at_all(name, tmp_path):
    model = opened(name)
    model.save_pretrained(tmp_path / "first", max_shard_size="5KB")
    reloaded = load_gated_model(type(model), tmp_path / "first")
    assert type(reloaded) is type(model)
    assert_same(output_of(reloaded), output_of(model))
    reloaded.save_pretrained(tmp_path / "second")
    for loader, folder in [(type(model), "first"), (transformers.AutoModel, "second")]:
        with pytest.raises(ValueError, match="load_gated_model"):
            loader.from_pretrained(tmp_path / folder)


def test_reloading_takes_another_head_and_transformers_options(tmp_path):
    model = opened("BertForMaskedLM")
    model.save_pretrained(tmp_path)
    classifier = load_gated_model(
        transformers.BertForSequenceClassification, tmp_path,
        num_labels=5, dtype=torch.float32, attn_implementation="eager",
    )  # fmt: skip
    assert classifier.config._attn_implementation == "eager"
    assert output_of(classifier).shape == (2, 5)
    assert_same(gates_of(classifier), gates_of(model.float()))


def test_a_model_that_shared_the_config_stays_plain(tmp_path):
    baseline = plain("GPT2Model")
    add_value_gates(transformers.GPT2Model(baseline.config))
    baseline.save_pretrained(tmp_path)
    assert_same(output_of(transformers.GPT2Model.from_pretrained(tmp_path)), output_of(baseline))
    with pytest.raises(SatlabError, match="lacks this model's value gates"):
        load_gated_model(transformers.GPT2Model, tmp_path)


def test_misuse_is_refused_with_a_reason(tmp_path):
    with pytest.raises(SatlabError, match="already has value gates"):
        add_value_gates(opened("BertForMaskedLM").bert)
    with pytest.raises(SatlabError, match="Linear is not one of them"):
        add_value_gates(torch.nn.Linear(2, 2))
    with pytest.raises(SatlabError, match="AutoModel is not one of them"):
        load_gated_model(transformers.AutoModel, tmp_path)
    with pytest.raises(SatlabError, match="two layers or more"):
        add_value_gates(plain("BertModel", num_hidden_layers=1))
    with pytest.raises(SatlabError, match="without the first layer's values"):
        opened("GPT2Model").forward(TOKENS)


def test_the_package_loads_neither_torch_nor_transformers():
    code = "import sys, satlab.interop; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_documented_example_trains_and_reloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/huggingface.md").read_text(), {}
    exec(page.split("## Gates for BERT")[1].split("```python")[1].split("```")[0], names)
    model, reloaded, tokens = names["model"].eval(), names["reloaded"], names["tokens"]
    assert [weight.any() for weight in gates_of(reloaded).values()] == [True, True]
    assert_same(reloaded(tokens).logits, model(tokens).logits)
