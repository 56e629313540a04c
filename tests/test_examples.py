"""Each example under examples/, through the commands that the docs give."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RMSNorm

from satlab.checks import contract
from satlab.evaluation import load_model
from satlab.model import UNSCORED, ModelOutputs, Transformer
from satlab.model.context import make_context
from satlab.model.init import initialise
from satlab.spec.plugins import load_target
from tests.helpers import (
    ROOT,
    SHAPE,
    SMALL,
    assert_same_run,
    assert_similar_run,
    metrics_of,
    newer,
    plan_of,
    press_ctrl_c,
    random_tokens,
    record_of,
    scrambled_model,
)
from tests.model.test_transformers_parity import CONFIG, their_name

EXAMPLES = ROOT / "examples"
LAB = ["--config-dir", EXAMPLES]
MTP = [
    "objective=custom",
    f"objective.target={EXAMPLES}/multi_token.py:MultiToken",
    "objective.weight=0.3",
    "objective.late_weight=0.1",
]


def verdicts(study="default"):
    return json.loads(Path(f"runs/{study}/report.json").read_text())["tables"]["verdicts"]


def test_the_docs_quote_the_examples_as_they_are():
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("extending", "parts"))
    quoted = re.findall(r"`(examples/\S+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL)
    assert len(quoted) >= 7
    for path, content in quoted:
        assert content in (ROOT / path).read_text(), path


@pytest.mark.parametrize("arch", ["conv", "small_parts"])
def test_the_parts_train(train, arch):
    folder = train(*LAB, f"arch={arch}", "mask_documents=true")
    assert metrics_of(folder)[-1]["train_loss"] < metrics_of(folder)[0]["train_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["conv", "small_parts"])
@pytest.mark.usefixtures("undrawn")
def test_the_parts_are_matched_audited_and_compared(satlab, monkeypatch, arch):
    monkeypatch.setattr(contract, "BF16_CONTEXT", 2048)
    assert re.search(
        r"d_ff 384 -> \d+|layers 4 -> \d", satlab("describe", *LAB, f"arch={arch}").out
    )
    audited = satlab("audit", *LAB, f"arch={arch}", "contract=true")
    assert audited.code == 0, audited
    assert arch != "conv" or audited.out.count("passed") == len(list(contract.checks("aot_eager")))
    small = [override for override in SMALL if override != "match=depth"]
    assert satlab("train", *LAB, "-m", f"arch=vanilla,{arch}", "seed=0,1", *small).code == 0
    compared = " ".join(satlab("compare").out.split())
    assert ("short_conv.taps (4 against off)" if arch == "conv" else "start (0.1") in compared
    assert "unmatched" not in compared


def test_lion_steps_by_the_sign_on_a_linear_schedule(train):
    options = [*LAB, "optim=lion", "optim.weight_decay=0", "schedule=linear", "schedule.warmup=0.4"]
    start = Transformer(plan_of(*SMALL).model)
    moved = load_model(train(*options, "budget.steps=1")).norm.weight - start.norm.weight
    assert_close(moved.abs(), torch.full((32,), 3e-4), rtol=1e-3, atol=0)
    rates = [record["lr"] / 3e-4 for record in metrics_of(train(*options, "budget.steps=5"))]
    assert rates == pytest.approx([0.5, 1, 0.75, 0.5, 0.25])


@pytest.mark.slow
def test_multi_token_prediction_costs_what_its_module_has():
    plain, mtp = (plan_of("size=130m", *own) for own in ([], MTP))
    d, vocabulary, context = 768, plain.model.vocab_size, plain.config.seq_len
    matrices = 4 * d * d + 3 * d * 3072 + 2 * d * d
    assert mtp.counts.objective.params == 10_620_800
    assert mtp.counts.params == plain.counts.params
    added = mtp.counts.flops_per_token - plain.counts.flops_per_token
    assert added == 6 * matrices + 6 * vocabulary * d + 12 * d * context
    budget = ["size=130m", "budget.flops=1e19"]
    assert plan_of(*budget, *MTP).steps == int(1e19) // (
        mtp.counts.flops_per_token_causal * mtp.config.batch.tokens
    )
    matched = plan_of("size=130m", "match=flops", *MTP)
    assert matched.flops_per_token == pytest.approx(plain.flops_per_token, rel=0.01)
    assert matched.counts.params < plain.counts.params


def test_multi_token_prediction_is_that_of_transformers():
    model, plugin = scrambled_model(dtype=torch.float32), plan_of(*SHAPE, *MTP).plugins["objective"]
    ours = load_target(plugin)(model.spec, **plugin.options)
    initialise(ours, 0)
    with torch.no_grad():
        for number, parameter in enumerate(ours.parameters()):
            parameter += 0.1 * torch.randn(
                parameter.shape, generator=torch.Generator().manual_seed(number)
            )
    config = transformers.Qwen3Config(**CONFIG, num_key_value_heads=2)
    theirs = newer("transformers.modeling_layers", "MtpLayer")(
        config, Qwen3DecoderLayer, Qwen3RMSNorm, 0
    )
    names = {"token_norm": "enorm", "hidden_norm": "hnorm", "merge": "eh_proj", "norm": "post_norm"}
    weights = {}
    for name, weight in ours.state_dict().items():
        if name.startswith("block.block."):
            weights[
                "mtp_block" + their_name(name.removeprefix("block.block.")).removeprefix("model")
            ] = weight
        else:
            weights[names[name.removesuffix(".weight")] + ".weight"] = weight
    theirs.load_state_dict(weights)

    row = random_tokens(2, 21)
    tokens, next_tokens, hidden = row[:, :-1], row[:, 1:], model.hidden_states(row[:, :-1])
    positions = torch.arange(19)[None]
    angles = transformers.Qwen3Model(config).rotary_emb(hidden, positions)
    causal = torch.full((1, 1, 19, 19), -torch.inf).triu(1)
    embedded = model.embedding[row[:, 1:-1]]
    states = theirs(embedded, hidden[:, :-1], angles, causal, positions, None)
    expected = F.cross_entropy((states @ model.head.T).mT, row[:, 2:], reduction="sum")

    context = make_context(model.spec, hidden, 0, None)
    outputs = ModelOutputs(tokens, next_tokens, hidden, model.embedding, model.head, context)
    found = ours(outputs, ours.targets(tokens, next_tokens))
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    grads = [
        torch.autograd.grad(loss, model.embedding, retain_graph=True) for loss in (found, expected)
    ]
    assert_close(*grads, rtol=0, atol=1e-4)

    # The third token ends a document, so neither of the next two may be a target from before it.
    masked = torch.tensor([[2, 3, UNSCORED, 5, 6]])
    assert ours.targets(None, masked).tolist() == [[3, UNSCORED, UNSCORED, 6, UNSCORED]]
    assert [ours.loss_weight(step, 6) for step in range(1, 7)] == [0.3] * 4 + [0.1] * 2


@pytest.mark.slow
def test_multi_token_prediction_resumes_and_is_dropped_for_evaluation(train, satlab, after_step):
    options = [*LAB, "objective=mtp", "mask_documents=true", "optim=muon"]
    whole = train(*options, "study=whole")
    assert_similar_run(train(*options, "batch.micro=1", "study=micro"), whole)
    after_step(3, press_ctrl_c)
    resumed = train(*options, code=130)
    assert satlab("train", f"run={resumed}").code == 0
    assert_same_run(resumed, whole)
    plain = train("mask_documents=true", "optim=muon", "study=plain")
    first, plain_first = metrics_of(whole)[0], metrics_of(plain)[0]
    assert first["train_loss"] == plain_first["train_loss"]
    assert first["grad_norm"] != plain_first["grad_norm"]
    assert first["flops"] > plain_first["flops"]
    assert load_model(whole).state_dict().keys() == load_model(plain).state_dict().keys()
    assert f"{record_of(whole)['val_loss']:.4f}" in satlab("eval", f"run={whole}").out


@pytest.mark.slow
def test_compare_reads_a_callbacks_metric_and_a_measure(satlab):
    logged = ["callbacks.norm.target=weight_norm.py:WeightNorm", "callbacks.norm.every=4"]
    arms = ["-m", "arch=vanilla,satformer", "seed=0,1", "audit=false", "budget.steps=8"]
    assert satlab("train", *LAB, *SMALL, *arms, *logged).code == 0
    models = {
        path.name.rpartition("-")[0]: load_model(path)
        for path in Path("runs/default").glob("*-seed*")
    }
    norms = {
        name: torch.cat([weight.flatten() for weight in model.parameters()]).norm().item()
        for name, model in models.items()
    }
    assert satlab("compare", "metric=weight_norm").code == 0
    gaps = [norms[f"satformer-seed{seed}"] - norms[f"vanilla-seed{seed}"] for seed in (0, 1)]
    assert verdicts()[0]["difference"] == pytest.approx(sum(gaps) / 2, abs=1e-4)

    shutil.copy(EXAMPLES / "accuracy.py", "accuracy.py")
    assert satlab("eval", "study=default", "measure=accuracy.py:next_token").code == 0
    assert satlab("compare", "metric=next_token/acc_top5").code == 0
    assert (verdicts()[0]["seeds"], "confounded" in verdicts()[0]["verdict"]) == (2, False)
    folder = next(Path("runs/default").glob("vanilla-seed0*"))
    metrics = json.loads((folder / "eval/measure-next_token.json").read_text())["metrics"]
    assert 0 < metrics["next_token/acc"] < metrics["next_token/acc_top5"] < 1
    # A measure counts by its syntax tree, so a new comment would make no new version.
    Path("accuracy.py").write_text(Path("accuracy.py").read_text().replace("topk(5)", "topk(4)"))
    satlab("eval", f"run={folder}", "measure=accuracy.py:next_token")
    assert "eval (measured with" in satlab("compare", "metric=next_token/acc").out


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_a_metric_that_misses_the_last_step_is_not_taken_for_final(satlab):
    logged = ["callbacks.norm.target=weight_norm.py:WeightNorm", "callbacks.norm.every=4"]
    satlab("train", *LAB, *SMALL, "-m", "arch=vanilla,satformer", "audit=false", *logged)
    assert "Add at.tokens=common" in satlab("compare", "metric=weight_norm").err
    assert (
        "weight_norm at 512 tokens"
        in satlab("compare", "metric=weight_norm", "at.tokens=common").out
    )
