"""`sweep=card`: its lines, and the table that `compare` makes of them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from satlab.config.compose import composer_for
from satlab.evaluation.finding import Finding
from satlab.evaluation.measures import BUILT_IN
from satlab.runs.record import Pace
from satlab.runs.sweeps import Role, Sweep, SweepSource, save_sweep
from satlab.sweep.jobs import plan_jobs
from tests.helpers import ROOT, SMALL, record_of


def planned(*overrides):
    with composer_for(None) as composer:
        jobs = plan_jobs(composer, ["sweep=card", "tune=false", *overrides], multirun=True).jobs
    return {job.plan.config.label: job.plan for job in jobs}


def test_the_baseline_is_shared_and_a_task_keeps_its_own_size():
    plans = planned("arch=san", "size=12m", "budget.steps=7", "optim=muon", "seed=0")
    on_text = [label for label, plan in plans.items() if not plan.config.task_label]
    assert sorted(on_text) == [
        "san,line=FLOPs", "san,line=parameters", "san,line=time", "vanilla,line=parameters",
    ]  # fmt: skip
    vanilla, timed, task = (plans[n] for n in (on_text[0], "san,line=time", "san,line=recall"))
    assert plans["san,line=FLOPs"].flops == pytest.approx(vanilla.flops, rel=0.01)
    assert (timed.config.budget.seconds, timed.steps) == ("baseline", 7)
    assert (task.model.d_model, task.steps, task.config.optim.name) == (64, 600, "adamw")


def test_a_window_that_suits_the_text_does_not_reach_the_tasks():
    plans = planned("arch.mixers=[sliding]", "arch.window=32", "seed=0")
    windows = [plans[f"vanilla_changed,line={n}"].model.window for n in ("parameters", "recall")]
    assert windows == [32, 2]


def stored_card(store, given, number, context=16):
    """A card with one line on text, whose loss at a length is that length plus its arm's loss."""
    roles = []
    for name, loss in (("vanilla", 3), ("new", 2)):
        arm_hash = f"{number}{loss:09}"
        for seed, folder in enumerate(store(name, [loss, loss + loss / 100], arm_hash)):
            record = record_of(folder)
            record["definition"]["seq_len"] = context
            (folder / "run.json").write_text(json.dumps(record))
            metrics = {f"length/{n}/loss": n + loss + seed for n in (context * 2, context * 4)}
            (folder / "eval").mkdir(exist_ok=True)
            finding = {"format": 1, "step": record["steps"], "metrics": metrics}
            (folder / "eval/length.json").write_text(json.dumps(finding))
        roles.append(Role(name=name, cell={"line": "parameters"}, arm_hash=arm_hash, seeds=[0, 1]))
    source = SweepSource(name="card.yaml", path=None, given=["arch=new", *given])
    return Sweep(command="satlab train", roles=roles, file=source)


def test_two_sizes_in_one_study_get_a_card_each_at_their_own_lengths(store, compare):
    save_sweep(Path("runs/s"), stored_card(store, [], 1))
    save_sweep(Path("runs/s"), stored_card(store, ["seq_len=32"], 2, context=32))
    small, large = compare("study=s").out.split("new against vanilla, with seq_len=32")
    assert re.search(r"Loss at 2 x the context +35.5000 +34.5000", small)
    assert re.search(r"Loss at 2 x the context +67.5000 +66.5000", large)


def test_a_line_without_a_verdict_stays_on_the_card(store, compare, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    sweep = stored_card(store, [], 1)
    vanilla, new = (role.model_copy(update={"cell": {"line": "FLOPs"}}) for role in sweep.roles)
    new.arm_hash, new.held_back = "untuned-0", "every tuning trial diverged"
    sweep.roles += [vanilla, new]
    save_sweep(Path("runs/s"), sweep)
    said = compare("study=s", "metric=[val_loss,val_bits_per_byte]").out
    assert re.search("Loss at equal FLOPs +no verdict, since for new every tuning trial", said)
    assert re.search("State, bytes +no verdict, since it has not been measured", said)
    assert "val_bits_per_byte" in said


@pytest.mark.slow
def test_a_hybrid_that_loses_a_mixer_on_a_task_gets_no_verdict_there(satlab, compare, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr("satlab.sweep.train.measure_card", lambda *_: None)
    Path("s.yaml").write_text(
        "arms: {vanilla: [], new: ['arch.mixers=[linear,linear,full]']}\n"
        "card: {recall: [task=mqar, budget.steps=1]}"
    )
    assert satlab("train", "sweep=s.yaml", "logger=none", "audit=false").code == 0
    assert "no verdict, since 2 layers leave no room for full" in compare("study=s").out


@pytest.mark.slow
def test_a_later_card_is_measured_in_turn_with_the_earlier_ones(satlab, monkeypatch):
    measured = []

    def cost(loaded, _):
        measured.append(loaded.config.arch.name)
        return Finding("cost", {}, {"machine": "abacus"}, "")

    monkeypatch.setitem(BUILT_IN, "cost", cost)
    monkeypatch.setattr("satlab.sweep.card.MEASURES", {"cost": "machine"})
    Path("s.yaml").write_text("arms: {vanilla: []}\ntakes_archs: true\ncard: {parameters: []}")
    for arch in ("resformer", "satformer", "satformer"):
        assert satlab("train", "sweep=s.yaml", *SMALL, "audit=false", f"arch={arch}").code == 0
    assert sorted(measured[2:]) == ["resformer", "satformer", "vanilla"]


@pytest.mark.slow
def test_a_card_from_its_two_commands(satlab, monkeypatch):
    """`fixed` comes in whole. So it has no cache to measure, and matching cannot change it."""

    def pace(meter, _):
        is_vanilla = meter._run.plan.config.arch.name == "vanilla"
        return Pace(step_seconds=1 if is_vanilla else 2, device="abacus")

    monkeypatch.setattr("satlab.training.speed.SpeedMeter.pace", pace)
    monkeypatch.setattr("satlab.launch.timing.LEAST_SECONDS", 0)
    monkeypatch.setattr("satlab.sweep.equal_time.ROUNDS", 2)
    monkeypatch.setattr("satlab.runtime.timing.TOLERATED_ON_CPU", 9)
    card = yaml.safe_load((ROOT / "sweeps/card.yaml").read_text())
    lines = {name: card["card"][name] for name in ("parameters", "FLOPs", "time")}
    card["card"] = lines | {"recall": ["task=mqar", "budget.steps=3"]}
    Path("card.yaml").write_text(yaml.safe_dump(card, sort_keys=False))
    shutil.copytree(ROOT / "examples", "mine")
    Path("mine/arch/fixed.yaml").write_text(
        "defaults: [recurrent, _self_]\nname: fixed\nvary: []\n"
    )
    command = [
        "train", "-m", "sweep=card.yaml", "--config-dir", "mine",
        "arch=delta_hybrid,fixed", "seed=0,1", "tune=false", "seq_len=16",
        "batch.tokens=64", "budget.steps=6", "size.layers=2", "data.val_tokens=2048",
        "tokenizer.vocab_size=300", "logger=none",
    ]  # fmt: skip
    result = satlab(*command)
    assert result.code == 0, result.err
    assert "Measuring" in result.out and "Measuring" not in satlab(*command).out
    said = satlab("compare", "study=card").out

    tables = json.loads(Path("runs/card/report.json").read_text())["tables"]
    rows = {row["line"]: row for row in tables["card"]}
    assert list(rows)[:3] == [f"Loss at equal {line}" for line in lines]
    # Two heads of 32, keys and values, in two layers or in one.
    number = (
        2 if record_of(next(Path("runs/card").glob("*seed0*")))["precision"] != "32-true" else 4
    )
    cache = rows["Cache, bytes per token"]
    assert [cache["vanilla"], cache["delta_hybrid"]] == [f"{n * 128 * number:,}" for n in (2, 1)]
    assert cache["verdict"] == "better (exact)"
    losses = [
        record["val_loss"]
        for record in map(record_of, Path("runs/card").glob("delta_hybrid,line=time-seed*"))
        if record["steps"] == 3
    ]
    assert rows["Loss at equal time"]["delta_hybrid"] == f"{sum(losses) / 2:.4f}"
    assert rows["Seeds that solve recall"]["vanilla"] == "0 of 2"
    assert "Loss at 8 x the context" in rows
    assert not any("confounded" in row["verdict"] for row in rows.values())
    assert said.startswith("delta_hybrid against vanilla")
    other = {row["line"]: row for row in tables["card-2"]}
    assert other["Cache, bytes per token"]["verdict"].startswith("no verdict")
    assert "times the FLOPs" in other["Loss at equal FLOPs"]["verdict"]


def test_the_tasks_other_optimiser_is_no_reason_to_tune_the_weight_decay():
    with composer_for(None) as composer:
        axes = plan_jobs(composer, ["sweep=card", "arch=san", "seed=0"], multirun=True).axes
    assert set(map(tuple, axes.values())) == {("optim.lr",), ("optim.lr", "optim.adam_lr")}
