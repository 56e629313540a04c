import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from satlab.data.batches import TrainingBatches
from satlab.data.prepare import prepare
from satlab.model import Transformer
from satlab.runtime import hardware
from satlab.training import speed as speed_module
from satlab.training.module import TrainingModule
from tests.helpers import (
    ARCHS,
    SMALL,
    checkpoint_of,
    metrics_of,
    plan_of,
    record_of,
    slow_but,
    trace_of,
)


def test_training_equals_a_plain_torch_loop(train):
    options = "arch=satformer z_loss=0.01 mask_documents=true optim.clip=0.25 schedule.warmup=0.3"
    options += " batch.tokens=1024 batch.micro=16"
    folder, plan = train(*options.split()), plan_of(*SMALL, options)
    corpus, model = prepare(plan.config), Transformer(plan.model)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    batches = TrainingBatches(corpus.sources, 16, 64, 0, corpus.tokenizer.separator)
    factors = [0.5, 1, *(0.55 + 0.45 * math.cos(math.pi * n / 4) for n in (1, 2, 3, 4))]
    unscored = 0
    for step, (factor, logged) in enumerate(zip(factors, metrics_of(folder), strict=True)):
        inputs, targets, documents = map(torch.tensor, batches.at(step))
        logits, scored = model(inputs, documents=documents), targets >= 0
        loss = F.cross_entropy(logits[scored], targets[scored])
        optimizer.zero_grad()
        (loss + 0.01 * logits[scored].logsumexp(-1).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25).item()
        for group in optimizer.param_groups:
            group["lr"] = plan.config.optim.lr * factor
        optimizer.step()
        unscored += (~scored).sum()
        assert norm > 0.25  # or clipping would go untested
        expected = (loss.item(), norm, group["lr"])
        assert (logged["train_loss"], logged["grad_norm"], logged["lr"]) == pytest.approx(
            expected, rel=1e-5
        )
    assert unscored
    assert_close(checkpoint_of(folder)["model"], model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("optim", ["adamw", "muon"])
def test_accumulation_changes_neither_trace_nor_intervals(train, optim):
    common = [
        f"optim={optim}",
        "budget.steps=10",
        "log_every=3",
        "val_every=4",
        "mask_documents=true",
    ]
    common += ["checkpoint.every_steps=4", "checkpoint.keep=9"]
    whole, divided = (train(*common, f"batch.micro={micro}", f"study={micro}") for micro in (8, 2))
    assert trace_of(divided) == [pytest.approx(record, rel=1e-4) for record in trace_of(whole)]
    assert [record["step"] for record in trace_of(divided)] == [1, 3, 4, 6, 8, 9, 10]
    assert [record["step"] for record in trace_of(divided) if "val_loss" in record] == [4, 8, 10]
    assert sorted(int(path.stem[5:]) for path in divided.glob("checkpoints/*")) == [4, 8, 10]


@pytest.mark.parametrize("arch", slow_but(["satformer"], ARCHS))
@pytest.mark.parametrize(
    "recipe", ["trainer.precision=32-true", "optim=muon schedule=wsd trainer.precision=bf16-mixed"]
)
def test_every_architecture_learns(train, arch, recipe):
    folder = train(f"arch={arch}", "budget.steps=40", *recipe.split())
    assert record_of(folder)["val_loss"] < math.log(300) - 0.7


def test_the_run_folder(train):
    folder = train("arch=satformer", "seed=3", "study=s", "trainer.precision=auto")
    record, last = record_of(folder), metrics_of(folder)[-1]
    assert folder.as_posix() == f"runs/s/satformer-seed3-{record['arm_hash']}"
    expected = {
        "format": 2,
        "status": "finished",
        "arm": "satformer",
        "seed": 3,
        "step": 6,
        "tokens": 768,
    }
    assert record.items() >= expected.items()
    assert record["params"] == sum(w.numel() for w in checkpoint_of(folder)["model"].values())
    assert record["precision"] == hardware.best_precision(hardware.pick_device())
    assert record["libraries"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert (record["val_loss"], record["val_bits_per_byte"]) == (
        last["val_loss"],
        last["val_bits_per_byte"],
    )
    assert last["flops"] == 768 * record["flops_per_token_causal"]
    assert 0 < last["gates/values_shut/layer01"] < 1


def test_mfu_and_end_to_end_speed(train, monkeypatch):
    assert "mfu" not in metrics_of(train("study=unknown"))[-1]
    clock, evaluate = [0.0], TrainingModule.evaluate

    def validate_for_100_seconds(self, validate):
        clock[0] += 100 * validate
        return evaluate(self, validate)

    def take_2_seconds(self, *_):
        clock[0] += 2

    monkeypatch.setattr(speed_module, "peak_flops", lambda device, precision: 1e9)
    monkeypatch.setattr(speed_module, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(TrainingModule, "evaluate", validate_for_100_seconds)
    monkeypatch.setattr(TrainingModule, "on_after_backward", take_2_seconds)
    folder = train("val_every=3")
    last, flops = metrics_of(folder)[-1], record_of(folder)["flops_per_token_causal"]
    speeds = {"": 128 / 2, "end_to_end_": 6 * 128 / (6 * 2 + 100)}
    for kind, speed in speeds.items():
        assert last[f"{kind}tokens_per_second"] == pytest.approx(speed)
        assert last[f"{kind}mfu"] == pytest.approx(speed * flops / 1e9)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("optim.lr=1e20 budget.steps=100", "nan"),
        ("optim.lr=30 optim.weight_decay=0 budget.steps=100", "for 50 steps"),
        ("optim.lr=30 budget.steps=3", "final validation loss"),
    ],
)
def test_a_diverged_run_stops_and_stays_diverged(satlab, train, overrides, reason):
    folder = train(*overrides.split(), code=1)
    record = record_of(folder)
    assert (record["status"], record["val_loss"]) == ("diverged", None)
    assert reason in record["reason"]
    assert record["step"] == metrics_of(folder)[-1]["step"] < 100
    assert "NaN" not in (folder / "metrics.jsonl").read_text()
    again = satlab("train", *SMALL, *overrides.split())
    assert again.code == 1
    assert "Skipping" in again.out


def test_a_budget_that_repeats_the_data_says_so(satlab):
    result = satlab("train", *SMALL, "data.max_tokens=256")
    assert "256 training tokens 3.00 times" in result.out


@pytest.mark.nightly
def test_130m_takes_real_steps_and_its_loss_falls(tmp_path):
    from satlab.commands.cli import main

    overrides = "size=130m seq_len=256 batch.tokens=1024 budget.steps=20 data.val_tokens=2048"
    overrides += " optim.lr=3e-4 schedule.warmup=0.2 logger=none trainer.compile=false"
    assert main(["train", *overrides.split(), f"runs_dir={tmp_path}"]) == 0
    (folder,) = tmp_path.glob("default/*-seed*")
    assert record_of(folder)["params"] == 128_404_096
    assert record_of(folder)["val_loss"] < metrics_of(folder)[0]["train_loss"] - 2
