"""Checkpoints are written while training goes on. Events, not clocks, order these tests."""

from pathlib import Path
from threading import Event

import pytest
import torch
from torch.testing import assert_close

from satlab.runtime.checkpoints import Draft
from satlab.training import saving
from tests.helpers import SMALL, assert_same_run, crash, press_ctrl_c, record_of

EVERY_3 = ["checkpoint.every_steps=3", "budget.steps=9", "checkpoint.keep=9", "optim=muon"]


@pytest.fixture
def held_write(monkeypatch):
    """After this is called, step 3's checkpoint is not written until the event is set."""
    release, write = Event(), Draft.write

    def write_when_released(self, *arguments):
        while self.step == 3 and not release.wait(0.01) and not self.is_abandoned:
            pass
        write(self, *arguments)

    def hold():
        monkeypatch.setattr(Draft, "write", write_when_released)
        return release

    yield hold
    release.set()


def saved(folder):
    return [int(path.stem[5:]) for path in sorted(folder.glob("checkpoints/step-*"))]


def only_run():
    (folder,) = Path("runs/default").glob("*-seed*")
    return folder


def test_steps_go_on_during_a_write_and_do_not_reach_what_is_written(train, after_step, held_write):
    after_step(3, press_ctrl_c)
    waited_for = train(*EVERY_3, "study=waited", code=130)
    release, seen = held_write(), []

    def look_and_release():
        seen.append((saved(only_run()), record_of(only_run())["checkpoint_step"]))
        release.set()

    after_step(5, look_and_release)
    folder = train(*EVERY_3)
    assert seen == [([], 0)]  # neither named nor recorded before it is whole
    assert saved(folder) == [3, 6, 9]
    ours, theirs = (
        torch.load(run / "checkpoints/step-00000003.pt") for run in (folder, waited_for)
    )
    for part in ("model", "optimizer"):
        assert_close(ours[part], theirs[part], rtol=0, atol=0)


@pytest.mark.parametrize(("event", "steps"), [(press_ctrl_c, [3, 4]), (crash, [3])])
def test_a_signal_or_a_fault_during_a_write_keeps_it(
    satlab, train, after_step, held_write, event, steps
):
    unbroken, release = train(*EVERY_3, "study=unbroken"), held_write()
    after_step(4, lambda: (release.set(), event()))
    satlab("train", *SMALL, *EVERY_3)
    assert saved(only_run()) == steps
    assert record_of(only_run())["checkpoint_step"] == steps[-1]
    assert f"From step {steps[-1]}" in satlab("train", *SMALL, *EVERY_3).out
    assert_same_run(only_run(), unbroken)


def test_a_second_ctrl_c_abandons_the_write(satlab, train, after_step, held_write):
    unbroken, release = train(*EVERY_3, "study=unbroken"), held_write()
    after_step(4, lambda: (press_ctrl_c(), press_ctrl_c()))
    folder = train(*EVERY_3, code=130)
    assert (saved(folder), record_of(folder)["checkpoint_step"]) == ([], 0)
    release.set()
    assert satlab("train", *SMALL, *EVERY_3).code == 0
    assert_same_run(folder, unbroken)
    assert not list(folder.glob("checkpoints/*.partial"))


def test_a_write_is_not_named_once_another_job_has_the_run(satlab, after_step, held_write):
    release = held_write()

    def take_over():
        next(Path("runs/default/.locks").glob("*.owner")).write_text("pid 1 on another\n")
        release.set()

    after_step(4, take_over)
    assert "pid 1 on another" in satlab("train", *SMALL, *EVERY_3).err
    assert saved(only_run()) == []


def test_without_memory_for_a_copy_training_waits(satlab, after_step, monkeypatch):
    monkeypatch.setattr(saving, "free_host_memory", lambda ranks, share: 1000)
    monkeypatch.setattr(saving, "_on_host", lambda content: crash())
    seen = []
    after_step(4, lambda: seen.append(record_of(only_run())["checkpoint_step"]))
    result = satlab("train", *SMALL, *EVERY_3)
    assert (result.code, seen) == (0, [3])
    assert result.out.count("training waits for each checkpoint") == 1
