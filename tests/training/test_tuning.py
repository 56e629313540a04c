import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from satlab.errors import SatlabError
from satlab.sweep import tuning
from satlab.sweep.tuning import Search, Tune
from tests.helpers import SMALL, crash, plan_of, press_ctrl_c, record_of

SWEEP = """\
arms: {vanilla: [], san: [arch=san]}
grid: {seed: [0]}
tune: {optim.lr: [0.01, 0.1, 1], seed: 7, budget_share: 0.5}
"""
COMMAND = ["train", "sweep=tuned.yaml", *SMALL, "data.val_tokens=256", "audit=false"]


def search(loss_at):
    """The rates of each round, and the result."""
    losses, rounds = {}, []

    def find(trial):
        rate = trial.config.optim.lr
        return SimpleNamespace(is_done=True, val_loss=losses[rate]) if rate in losses else None

    own = Search(plan_of(), Tune(**{"optim.lr": [4, 1, 2]}), find)
    while isinstance(state := own.next(), list):
        rounds.append([trial.config.optim.lr for trial in state])
        losses |= {rate: loss_at(rate) for rate in rounds[-1]}
    return rounds, state and (state.rate, state.is_at_edge)


@pytest.mark.parametrize(
    ("loss_at", "extensions", "result"),
    [
        (lambda rate: abs(math.log(rate / 2)), [], (2, False)),
        (lambda rate: abs(math.log(rate / 8)), [8, 16], (8, False)),
        (lambda rate: None if rate > 0.6 else 1 - rate, [0.5, 0.25], (0.5, False)),
        (lambda rate: -rate, [8, 16, 32, 64], (64, True)),
        (lambda rate: None, [0.5, 0.25, 0.125, 0.0625], None),
    ],
)
def test_the_grid_grows_until_the_best_rate_lies_inside(loss_at, extensions, result):
    assert search(loss_at) == ([[1, 2, 4], *([rate] for rate in extensions)], result)


def test_several_keys_are_tuned_in_turn():
    losses, grids = {}, {"optim.lr": [0.01, 0.02, 0.04], "optim.momentum": [0.5, 0.7, 0.9]}

    def find(trial):
        values = trial.config.optim.lr, trial.config.optim.momentum
        losses[values] = abs(math.log(values[0] / 0.04)) - values[1]
        return SimpleNamespace(is_done=True, val_loss=losses[values])

    def searched(**keys):
        return Search(
            plan_of("optim=muon"), Tune(**keys), find, lambda _: plan_of().config.arch
        ).next()

    found = searched(**grids)
    assert found.values == {"optim.lr": 0.04, "optim.momentum": 0.9}
    assert [stage.is_at_edge for stage in found.stages] == [False, True]  # 1.16 is no momentum
    assert found.number_of_trials == len(losses) == 6
    for key, message in (("batch.micro", "changes nothing"), ("arch.init_sd", "init_sd")):
        with pytest.raises(SatlabError, match=message):
            searched(**{key: [1, 2, 4]})


@pytest.mark.slow
def test_what_is_tuned_for_every_arm_is_no_confound_and_is_drawn(satlab):
    keys = "optim.adam_lr: [0.003, 0.01, 0.03], arch.init_std: [0.02, 0.04, 0.08]"
    Path("tuned.yaml").write_text(SWEEP.replace("optim.lr: [0.01, 0.1, 1]", keys))
    assert satlab(*COMMAND, "optim=muon").code == 0
    assert satlab("compare", "study=tuned").code == 0
    report = json.loads(Path("runs/tuned/report.json").read_text())
    chosen = [row for row in report["tables"]["tuning"] if row["choice"] and row["arm"] == "san"]
    definition = record_of(next(Path("runs/tuned").glob("san-seed*")))["definition"]
    assert definition["optim"]["adam_lr"] == chosen[0]["optim.adam_lr"]
    assert definition["model"].get("init_std", 0.02) == chosen[1]["arch.init_std"]
    assert all("edge" in confound["detail"] for confound in report["confounds"])
    assert "optim.adam_lr" in Path("runs/tuned/report/rates.svg").read_text()


def assert_tuned():
    trials = list(map(record_of, Path("runs/tuned/tuned-tuning").glob("*-seed*")))
    assert {(trial["seed"], trial["steps"]) for trial in trials} == {(7, 3)}
    runs = list(map(record_of, Path("runs/tuned").glob("*-seed*")))
    assert [(run["seed"], run["step"]) for run in runs] == [(0, 6)] * 2
    for run in runs:
        own = [
            trial for trial in trials if trial["arm"].startswith(run["arm"]) and trial["val_loss"]
        ]
        best = min(own, key=lambda trial: trial["val_loss"])
        assert run["definition"] == best["definition"] | {"steps": 6}


@pytest.mark.slow
def test_a_sweep_tunes_each_arm_resumes_and_reports_its_rates(satlab, after_step):
    Path("tuned.yaml").write_text(SWEEP)
    assert "8 jobs" in satlab(*COMMAND, "--dry-run").out
    after_step(2, press_ctrl_c)
    assert satlab(*COMMAND).code == 130
    after_step(3, crash)
    failed = satlab(*COMMAND)
    assert (failed.code, "vanilla: waits for the trials at 0.01." in failed.out) == (1, True)
    assert [path.name.split("-")[0] for path in Path("runs/tuned").glob("*-seed*")] == ["san"]
    assert satlab(*COMMAND).code == 0
    assert_tuned()
    assert "Tuning:" not in satlab(*COMMAND).out
    assert "Left to do: 0 tokens" in satlab(*COMMAND, "--dry-run").out
    assert "untuned" not in satlab("compare", "study=tuned").out
    report = json.loads(Path("runs/tuned/report.json").read_text())
    assert [row["choice"] for row in report["tables"]["tuning"]].count("chosen") == 2
    assert (report["confounds"], len(report["commands"])) == ([], 2)


@pytest.mark.slow
def test_an_arm_whose_every_trial_diverges_stays_in_the_report(satlab, monkeypatch):
    monkeypatch.setattr(tuning, "MAX_EXTENSIONS", 0)
    wild = SWEEP.replace("[arch=san]", "[arch=san, optim.weight_decay=1e30]")
    Path("tuned.yaml").write_text(f"{wild}claims: {{san: It diverges.}}")
    assert satlab(*COMMAND).code == 1
    assert "san has no verdict, since every tuning trial" in satlab("compare", "study=tuned").out
    assert "Claimed: It diverges." in Path("runs/tuned/report.html").read_text()


@pytest.mark.slow
def test_tuning_works_on_the_parallel_launcher(satlab):
    Path("tuned.yaml").write_text(SWEEP)
    assert satlab(*COMMAND, "hydra/launcher=parallel").code == 0
    assert_tuned()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("seed: 7", "seed: 0", "would bias"),
        ("[0.01, 0.1, 1]", "[0.1, 1]", "three values"),
        ("vanilla: []", "vanilla: [optim.lr=1]", "both sets and tunes"),
        ("optim.lr:", "optim.clp:", "Unknown key optim.clp"),
    ],
)
def test_an_unfair_or_faulty_search_is_refused(satlab, old, new, said):
    Path("tuned.yaml").write_text(SWEEP.replace(old, new))
    assert said in satlab("describe", "sweep=tuned.yaml").err
