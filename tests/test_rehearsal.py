"""The rehearsal can fail. `make gpu-rehearsal` runs it on the built-in parts."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT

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


def test_a_cpu_tensor_or_a_graph_break_in_a_mixer_fails():
    code, reports = rehearsed("WithCpuTensor", "WithGraphBreak")
    assert code == 1
    assert "two devices, cuda:0 and cpu" in reports["WithCpuTensor"]
    assert "cut into several graphs" in reports["WithGraphBreak"]
