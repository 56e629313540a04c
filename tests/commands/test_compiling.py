"""`trainer.compile=auto` goes by the work of the whole sweep."""

import pytest

from satlab.launch.launcher import Launcher
from satlab.spec.execution import wants_compiling
from satlab.sweep import compiling
from tests.helpers import jobs_of, plan_of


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
    assert decided(overrides, monkeypatch, launcher=Elsewhere) is None
