import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from satlab.data.prepare import prepare
from satlab.evaluation import load_model
from satlab.runs.record import Stretches
from satlab.study.statistics import text_variance
from tests.helpers import SMALL, plan_of, record_of

NOTE = "may not hold on other text"


def as_runs(losses, tokens, weight=1.0):
    return [[Stretches(weight=weight, tokens=tokens, nats=list(run * tokens))] for run in losses]


def test_stretches_are_the_losses_of_equal_parts_of_the_text(satlab, train):
    options = ["data.val_tokens=1201", "batch.micro=2"]
    folder, corpus = train(*options), prepare(plan_of(*SMALL, *options).config)
    ids = torch.tensor(corpus.sources[0].val.read(0, 1201))
    logits = load_model(folder)(ids[:-1].view(-1, 16)).flatten(0, 1)
    nats = F.cross_entropy(logits, ids[1:], reduction="none").view(4, 300).sum(1).tolist()
    satlab("eval", f"run={folder}", "batch.micro=7")
    evaluated = json.loads((folder / "eval/loss.json").read_text())["stretches"]
    for (found,) in (record_of(folder)["val_stretches"], evaluated):
        assert found == {"weight": 1, "tokens": [300] * 4, "nats": pytest.approx(nats, rel=1e-5)}


def test_the_two_errors_add_up_to_the_spread_over_new_seeds_and_new_text():
    random, tokens = np.random.default_rng(0), [200, 300] * 16
    means, from_text, from_seeds = [], [], []
    for _ in range(1500):
        of_text, of_seeds = random.normal(0, 0.04, 32), random.normal(0, 0.01, (4, 1))
        table = 0.5 + of_text + of_seeds + random.normal(0, 0.04, (4, 32))
        by_seed = np.average(table, axis=1, weights=tokens)
        means.append(by_seed.mean())
        from_seeds.append(by_seed.var(ddof=1) / 4)
        from_text.append(text_variance(as_runs(table, tokens), as_runs(0 * table, tokens)))
    truth = 0.04**2 * np.sum(np.square(tokens)) / np.sum(tokens) ** 2
    assert np.mean(from_text) == pytest.approx(truth, rel=0.03)
    assert np.mean(from_text) + np.mean(from_seeds) == pytest.approx(np.var(means), rel=0.1)


def test_a_source_counts_by_the_square_of_its_weight():
    table, tokens = np.array([[1.0, 3.0], [1.0, 3.0]]), [5, 5]
    assert text_variance(as_runs(table, tokens, 0.5), as_runs(0 * table, tokens, 0.5)) == 0.25


def test_a_verdict_that_rests_on_one_stretch_gets_a_note(compare, store):
    def arm(label, gaps):
        for seed in range(3):
            losses = 3 + np.array([gaps]) * (1 + seed / 100)
            stretches = [source.model_dump() for source in as_runs(losses, [10] * 4)[0]]
            store(label, {seed: losses.mean()}, val_stretches=stretches)

    arm("vanilla", [0, 0, 0, 0])
    arm("even", [-0.1, -0.1, -0.1, -0.1])
    arm("patchy", [-0.7, 0.1, 0.1, 0.1])
    lines = compare("study=s").out.splitlines()
    assert [line.split()[1] for line in lines if NOTE in line] == ["patchy:"]
    rows = [line.split() for line in lines if line.endswith("%") and " vanilla " in line]
    assert rows == [
        ["even", "vanilla", "-0.1010", "0.0006", "0.0000", "0%"],
        ["patchy", "vanilla", "-0.1010", "0.0006", "0.2020", "100%"],
    ]
