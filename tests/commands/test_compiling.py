"""`trainer.compile=auto` goes by the work of the whole sweep."""

import signal
from pathlib import Path

import pytest
import torch

from satlab.launch.launcher import Launcher
from satlab.model import Transformer
from satlab.runtime import hardware
from satlab.spec.execution import wants_compiling
from satlab.sweep import compiling
from satlab.training import building
from tests.helpers import SMALL, jobs_of, plan_of, record_of


class Elsewhere(Launcher):
    is_local = False


def decided(overrides, monkeypatch, cores=2, launcher=Launcher):
    monkeypatch.setattr(compiling, "usable_cores", lambda: cores)
    monkeypatch.setattr(compiling, "count_gpus", lambda: 1)
    planned = compiling.with_compiling_decided(jobs_of(overrides), launcher())
    (kinds,) = {job.compiles_on for job in planned.jobs}
    return kinds


@pytest.mark.parametrize(
    ("overrides", "kinds"),
    [
        ("budget.steps=100 seed=0,1 tune=false", set()),
        ("budget.steps=100 seed=range(20) tune=false", {"cpu"}),
        ("budget.steps=100 seed=0,1 arch=vanilla,satformer optim=muon tune=true", {"cpu"}),
        ("budget.steps=100 seed=range(20) tune=false arch=attnres", set()),
        ("size=130m budget.tokens=1e7 seed=range(20) tune=false", {"cpu", "cuda"}),
        ("budget.seconds=5 seed=range(20) tune=false", {"cuda"}),
        ("sweep=demo", set()),
    ],
)
def test_a_sweep_compiles_where_all_its_runs_win_the_time_back(monkeypatch, overrides, kinds):
    assert decided(overrides, monkeypatch) == kinds


def test_a_run_of_such_a_sweep_would_not_compile_alone():
    assert not wants_compiling(plan_of("budget.steps=100"), on_gpu=False, cores=2)
    assert not wants_compiling(plan_of("size=130m budget.tokens=1e7"), on_gpu=True)


def test_each_core_and_each_machine_must_win_its_own_wait_back(monkeypatch):
    overrides = "budget.steps=100 seed=range(20) tune=false"
    assert decided(overrides, monkeypatch, cores=64) == set()
    assert decided(overrides, monkeypatch, launcher=Elsewhere) == set()
    ladder = "size=tiny,130m budget.tokens=1e7 tune=false"
    assert decided(ladder, monkeypatch, launcher=Elsewhere) == {"cpu"}


@pytest.mark.parametrize("launcher", [[], ["hydra/launcher=basic"]])
def test_the_decision_reaches_every_run_and_outlasts_its_command(
    satlab, monkeypatch, after_step, launcher
):
    monkeypatch.setattr(building, "compile_blocks", lambda model: None)
    monkeypatch.setattr(hardware, "find_compiler", lambda device: "g++")
    monkeypatch.setattr(compiling, "pays_to_compile", lambda runs, on_gpu, devices: not on_gpu)
    after_step(3, lambda: signal.raise_signal(signal.SIGINT))
    sweep = ["train", "-m", *SMALL, "seed=0,1", "audit=false", *launcher]
    assert satlab(*sweep).code == 130
    (first,) = Path("runs/default").glob("*-seed0-*")
    assert satlab("train", f"run={first}").code == satlab(*sweep).code == 0
    assert satlab("repeat", "study=default", "to=again").code == 0
    ways = [record_of(folder)["executions"] for folder in Path("runs").glob("*/*-seed*")]
    assert [[way["trainer.compile"] for way in own] for own in ways] == [[True]] * 4


@pytest.mark.slow
def test_a_compiled_block_on_a_cpu_does_not_recompute_its_attention():
    model = Transformer(plan_of(*SMALL, "size.layers=1", "seq_len=128").model)
    building.compile_blocks(model)
    tokens = torch.zeros(2, 128, dtype=torch.long)
    for _ in range(2):  # The first pass compiles.
        with torch.profiler.profile() as trace:
            with hardware.autocast(tokens.device, "bf16-mixed"):
                hidden = model.hidden_states(tokens)
            hidden.sum().backward()
    calls = {event.key: event.count for event in trace.key_averages()}
    assert calls["aten::_scaled_dot_product_flash_attention_for_cpu"] == 1
