"""The rehearsal can fail. `make gpu-rehearsal` runs it on the built-in parts."""

import subprocess
import sys

import pytest

from benchmarks.rehearsal.waits import rehearse_waits
from satlab.training.figures import FigureReader
from tests.helpers import ROOT, SMALL, plan_of

pytestmark = pytest.mark.slow


def rehearsed(*mixers):
    """By mixer, the outcome with masks."""
    models = [
        f"arch.mixers=own +arch.plugins.own.target=tests.plugins:{name} size.layers=2"
        for name in mixers
    ]
    command = [sys.executable, "-m", "benchmarks.rehearsal.run", "--stage=passes", *models]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    reports = ended.stdout.replace("\n  FAILED", "\n  ok    ").split("\n  ok    ")[2::2]
    return ended.returncode, dict(zip(mixers, reports, strict=True))


def test_a_sound_plug_in_passes_and_draws_its_values_on_the_cpu():
    code, reports = rehearsed("ShortAttention", "PlainAttention")
    assert code == 0, reports
    assert all("1 graph for 2 blocks" in report for report in reports.values())


def test_a_cpu_tensor_a_wait_or_a_graph_break_in_a_mixer_fails():
    code, reports = rehearsed("WithCpuTensor", "WithCopyFromHost", "WithGraphBreak")
    assert code == 1
    assert "two devices, cuda:0 and cpu" in reports["WithCpuTensor"]
    assert "makes the host wait" in reports["WithCopyFromHost"]
    assert "cut into several graphs" in reports["WithGraphBreak"]


def test_a_loop_that_reads_its_figures_at_every_step_fails(monkeypatch, satlab):
    monkeypatch.setattr(FigureReader, "is_due", lambda *_: True)
    with pytest.raises(RuntimeError, match="waits in 6 of 6 steps"):
        rehearse_waits(plan_of(*SMALL))
