"""The host reads the figures of many steps at once, and that changes nothing but their times."""

import pytest

from satlab.training.figures import FigureReader
from tests.helpers import assert_same_run, metrics_of, record_of, trace_of


@pytest.fixture
def prompt_and_late(train, monkeypatch):
    """Returns two runs, and the steps at which the late one was read."""
    reads, read = [], FigureReader.read

    def noting(self, step):
        reads.append(step)
        read(self, step)

    def call(overrides, code=0):
        monkeypatch.setattr(FigureReader, "seconds_between_reads", 0)
        prompt = train(*overrides.split(), "study=prompt", code=code)
        monkeypatch.setattr(FigureReader, "seconds_between_reads", 600)
        monkeypatch.setattr(FigureReader, "read", noting)
        return prompt, train(*overrides.split(), "study=late", code=code), reads

    return call


def test_every_step_is_logged_with_its_own_figures(prompt_and_late):
    options = "arch=moe budget.steps=20 log_every=1 val_every=12 checkpoint.every_steps=19"
    prompt, late, reads = prompt_and_late(options)
    assert reads[-3:] == [12, 19, 20]
    assert_same_run(late, prompt)
    of_parts = [key for key in metrics_of(prompt)[0] if "ffn" in key]
    assert of_parts
    assert trace_of(late, of_parts) == trace_of(prompt, of_parts)
    assert [record["step"] for record in trace_of(late)] == list(range(1, 21))


def test_a_run_diverges_at_the_same_step_though_that_is_found_later(prompt_and_late):
    options = "optim.lr=30 optim.weight_decay=0 budget.steps=100 val_every=100"
    prompt, late, reads = prompt_and_late(options, code=1)
    assert reads[-1] > record_of(late)["step"]
    for key in ("status", "reason", "step", "tokens"):
        assert record_of(late)[key] == record_of(prompt)[key]
    assert trace_of(late) == trace_of(prompt)
