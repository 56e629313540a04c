import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from satlab.evaluation import load_model
from satlab.model import Transformer
from satlab.spec.counts import count
from tests.helpers import assert_similar_run, metrics_of, press_ctrl_c, random_tokens, record_of
from tests.interop.helpers import SMOL, TRAINING, imported, save_checkpoint

LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 32,
}  # fmt: skip
CHECKPOINTS = {
    "llama, sharded": {"rms_norm_eps": 1e-2, "shard": "50KB"},
    "llama 3": {"rope_parameters": LLAMA3, "tie_word_embeddings": False},
    "qwen3": {"family": "Qwen3", "head_dim": 16, "num_attention_heads": 6},
}


def only_run(study="default"):
    (folder,) = Path("runs", study).glob("*-seed*")
    return folder


@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_an_import_has_the_logits_and_counts_of_transformers(tmp_path, options):
    theirs, tokens = save_checkpoint(tmp_path, **options), random_tokens(2, 64)
    ours = imported(tmp_path).model
    assert_close(ours(tokens), theirs(tokens).logits, rtol=0, atol=1e-5)
    counts = count(ours.spec, 64)
    assert counts.params == theirs.num_parameters()
    with torch.device("meta"), FlopCounterMode(display=False) as flops:
        Transformer(ours.spec)(tokens.to("meta")).sum().backward()
    assert counts.flops_per_token == flops.get_total_flops() / tokens.numel()


@pytest.mark.parametrize(
    "gate", ["activation=relu", "activation=tanh", "hidden=6", "shared=true", "bias=true"]
)
def test_retrofitted_gates_change_nothing_and_have_a_gradient(tmp_path, gate):
    save_checkpoint(tmp_path)
    tokens, model = (
        random_tokens(2, 16),
        imported(tmp_path, "arch=satformer", f"arch.gate.{gate}").model,
    )
    assert torch.equal(model(tokens), imported(tmp_path).model(tokens))
    F.cross_entropy(model(tokens)[0, :-1], tokens[0, 1:]).backward()
    gates = [block.mixer.values.gate for block in model.blocks[1:]]
    assert all(getattr(gate, "proj", gate).weight.grad.abs().min() > 0 for gate in gates)


def test_training_starts_from_the_checkpoint_and_then_needs_its_weights_no_more(satlab, after_step):
    theirs = save_checkpoint(source := Path("Año, it's ${x}"), tie_word_embeddings=False)
    command = ["train", f"pretrained={source}", *TRAINING, "budget.steps=4"]
    assert satlab(*command, "study=plain").code == 0
    after_step(2, press_ctrl_c)
    assert satlab(*command, "arch=satformer").code == 130
    (source / "model.safetensors").unlink()
    assert "From step 2" in satlab("train", f"run={only_run()}").out
    assert satlab("eval", f"run={only_run()}").code == 0
    plain, gated = (metrics_of(only_run(study))[0] for study in ("plain", "default"))
    assert plain["train_loss"] == gated["train_loss"]
    model = load_model(only_run())
    assert 0 < (model.head - theirs.lm_head.weight).abs().max() < 1e-3
    assert model.blocks[1].mixer.values.gate.proj.weight.all()


def test_the_arm_follows_the_weights_and_not_their_folder(satlab):
    save_checkpoint("one")
    shutil.copytree("one", "two")
    command = ["train", *TRAINING, "budget.steps=1", "audit=false"]
    satlab(*command, "pretrained=one")
    first = only_run()
    assert "Skipping" in satlab(*command, "pretrained=two").out
    weights = load_file("two/model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, "one/model.safetensors")
    assert "Finished" in satlab(*command, "pretrained=one").out
    assert len(list(Path("runs/default").glob("*-seed*"))) == 2
    assert (
        "no longer those" in satlab("train", "--config", first / "config.yaml", "study=again").err
    )


def test_evaluating_a_pretrained_model_gives_the_loss_of_transformers(satlab):
    theirs = save_checkpoint("model")
    options = ["seq_len=40", "data.val_tokens=41"]
    assert satlab("eval", "pretrained=model", *options).code == 0
    tokens = torch.tensor(imported("model", *options).corpus.sources[0].val.read(0, 41))[None]
    (saved,) = Path("runs/pretrained").glob("model-*/eval/loss.json")
    expected = theirs(tokens, labels=tokens).loss.item()
    assert json.loads(saved.read_text())["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"model_type": "mistral"}, "model_type=mistral"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2.0}}, "=linear"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 1},
            "sliding_window",
        ),
        ({"num_hidden_layers": 2}, "the weight model.layers.2."),
        ({"num_hidden_layers": 4}, "lacks the weight model.layers.3."),
        ({"intermediate_size": 50}, "calls for [50, 32]"),
        ({"tie_word_embeddings": True}, "is not its embedding"),
        ({"vocab_size": 200}, "more than the model's 200"),
    ],
)
def test_a_feature_that_satlab_lacks_is_refused_by_name(satlab, change, named):
    save_checkpoint("model", tie_word_embeddings=False)
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    result = satlab("generate", "pretrained=model")
    assert (result.code, named in result.err) == (2, True), result


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("size.layers=2", "decides size.layers"),
        ("tokenizer=gpt2", "decides tokenizer"),
        ("arch=san", "would change the function"),
        ("arch=satformer arch.gate.activation=sigmoid", "cannot start shut"),
        ("pretrained=./nowhere", "is not a folder"),
    ],
)
def test_keys_that_contradict_the_checkpoint_are_refused(satlab, override, said):
    save_checkpoint("model")
    assert said in satlab("describe", "pretrained=model", *override.split()).err


def test_a_tied_checkpoint_may_store_its_head_alone(tmp_path):
    theirs, tokens = save_checkpoint(tmp_path), random_tokens(2, 16)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, tmp_path / "head.safetensors")
    (tmp_path / "head.safetensors").replace(tmp_path / "model.safetensors")
    assert_close(imported(tmp_path).model(tokens), theirs(tokens).logits, rtol=0, atol=1e-5)


def test_a_model_in_the_cache_makes_no_call_to_the_hub(tmp_path, monkeypatch):
    import huggingface_hub

    repository, commit, calls = tmp_path / "models--team--model", "0" * 40, []
    save_checkpoint(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)

    def refuse(_client, request, **_):
        calls.append(request.url)
        raise AssertionError

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(type(huggingface_hub.get_session()), "send", refuse)
    assert (imported("team/model").end_tokens, calls) == ({0}, [])


def test_damaged_weights_are_refused_before_a_run_exists(satlab):
    save_checkpoint("model")
    weights = Path("model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-10])
    assert "is damaged" in satlab("train", "pretrained=model", *TRAINING).err
    assert not list(Path().glob("runs/*/*-seed*"))


@pytest.mark.slow
def test_fsdp_starts_from_the_same_weights(satlab):
    save_checkpoint("model", "Qwen3", tie_word_embeddings=False)
    command = ["train", "pretrained=model", "arch=satformer", *TRAINING, "budget.steps=4"]
    assert satlab(*command, "study=one").code == 0
    assert satlab(*command, "trainer=fsdp", "trainer.devices=2").code == 0
    assert_similar_run(only_run(), only_run("one"))


@pytest.mark.slow
def test_smollm2_gives_the_logits_of_transformers():
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    loaded = imported(SMOL)
    text = "The town lay at the mouth of a slow river, and in 1851 it had 4,200 inhabitants."
    assert loaded.prompt(text) == transformers.AutoTokenizer.from_pretrained(SMOL).encode(text)
    tokens = torch.tensor([loaded.prompt(text)])
    with torch.no_grad():
        assert_close(loaded.model(tokens), theirs(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.nightly
def test_smollm2s_retrofitted_gates_start_at_its_loss_and_move(satlab):
    command = ["train", f"pretrained={SMOL}", "seq_len=128", "batch.tokens=256", "logger=none"]
    assert satlab(*command, "data.val_tokens=512", "budget.steps=1", "study=plain").code == 0
    assert satlab(*command, "data.val_tokens=512", "budget.steps=10", "arch=satformer").code == 0
    first, *_, last = metrics_of(only_run())
    assert first["train_loss"] == metrics_of(only_run("plain"))[0]["train_loss"]
    means = [value for key, value in last.items() if key.startswith("gates/values/")]
    assert len(means) == 29
    assert min(means) > 0
    assert record_of(only_run())["val_loss"] < 4
