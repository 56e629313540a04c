"""Tuning under real training. tests/study/test_tuning.py has the cases that need none."""

import json
from pathlib import Path

import pytest

from satlab.runs.sweeps import read_sweeps
from tests.helpers import SMALL, jobs_of, press_ctrl_c, record_of

COMMAND = ["train", "-m", *SMALL, "data.val_tokens=256", "audit=false", "tune=true"]
OPTIMISER = """
import torch

class Plain(torch.optim.Optimizer):
    def __init__(self, groups, lr, unit=1.0, gain_lr=0.1, lr_decay=0.5):
        super().__init__(groups, {"lr": lr, "unit": unit})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weights in group["params"]:
                weights.sub_(weights.grad.sign(), alpha=group["lr"] * group["unit"])
"""


def test_a_custom_optimiser_tunes_each_of_its_rates_and_only_a_decay_that_it_has(satlab):
    Path("plain.py").write_text(OPTIMISER)
    Path("s.yaml").write_text(
        "arms: {vanilla: [optim=custom, optim.target=plain.py:Plain],\n"
        "  radam: [optim=custom, 'optim.target=torch.optim:RAdam']}"
    )
    axes = jobs_of("sweep=s.yaml", "tune=true", *SMALL).axes.values()
    assert [list(own) for own in axes] == [
        ["optim.lr", "optim.gain_lr"],
        ["optim.lr", "optim.weight_decay"],
    ]


@pytest.mark.slow
def test_a_search_resumes_and_is_the_same_on_lasting_workers(satlab, after_step):
    after_step(2, press_ctrl_c)
    assert satlab(*COMMAND, "study=a").code == 130
    assert "Trials: 1 interrupted." in satlab("status", "study=a").out
    assert satlab(*COMMAND, "study=a").code == 0
    assert satlab(*COMMAND, "study=b", "hydra/launcher=parallel").code == 0
    ours, theirs = (read_sweeps(Path("runs", name))[0].roles[0].tuning for name in "ab")
    assert ours.values == theirs.values
    trials = list(map(record_of, Path("runs/a/a-tuning").glob("*-seed*")))
    assert {(trial["seed"], trial["steps"]) for trial in trials} == {(100, 6)}
    assert sorted(t["val_loss"] for t in trials) == sorted(t.loss for t in ours.trials)
    (run,) = map(record_of, Path("runs/a").glob("*-seed*"))
    assert run["definition"]["optim"]["lr"] == ours.values["optim.lr"]


@pytest.mark.slow
def test_an_optimiser_is_behind_itself_in_other_units_until_it_is_tuned(satlab):
    Path("plain.py").write_text(OPTIMISER.replace(" gain_lr=0.1,", ""))
    Path("s.yaml").write_text(
        "common: [optim=custom, optim.target=plain.py:Plain, budget.steps=20]\n"
        "arms: {vanilla: [], twin: [optim.unit=0.13]}\ntests: [optim.options]\nseeds: {max: 4}"
    )
    keys = [key for key in COMMAND[:-1] if not key.startswith("budget")]
    for study, tune, verdicts in (("a", "false", ["behind"]), ("b", "true", ["unresolved"])):
        assert satlab(*keys, "sweep=s.yaml", f"study={study}", f"tune={tune}").code == 0
        assert satlab("compare", f"study={study}").code == 0
        report = json.loads(Path("runs", study, "report.json").read_text())
        assert [verdict["outcome"] for verdict in report["verdicts"]] == verdicts
