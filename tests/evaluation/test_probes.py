import math
import re
from collections import Counter

import numpy as np
import pytest
import torch

from satlab.data.batches import TrainingBatches
from satlab.data.facts import Planter, invent
from satlab.data.prepare import prepare
from satlab.errors import SatlabError
from satlab.evaluation.facts import ask, measure_facts
from satlab.evaluation.recall import measure_recall, probe_copying, probe_lookup
from satlab.evaluation.scoring import Score
from satlab.model import Transformer
from tests.evaluation.helpers import loaded_model_of, saved
from tests.helpers import SHAPE, SMALL, plan_of, record_of
from tests.test_plugins import plugged

FACTS = ["facts.count=4", "facts.frequencies=[1,5]", "seq_len=64", "batch.tokens=512"]


class ExactLookup(Transformer):
    """Predicts what followed the last `stretch` tokens when they came before."""

    stretch = 1

    def hidden_states(self, tokens, documents=None, cache=None):
        found = torch.zeros(*tokens.shape, 300)
        for row, ids in enumerate(tokens.tolist()):
            text = "".join(map(chr, ids))
            for end in range(self.stretch, len(text) + 1):
                if (at := text.find(text[end - self.stretch : end], 0, end - 1)) >= 0:
                    found[row, end - 1, ids[at + self.stretch]] = 50
        return found

    @property
    def head(self):
        return torch.eye(300)


def lookup_subject(*overrides):
    # With a plug-in, whole sequences are fed.
    spec = plan_of(*SHAPE, *plugged("Gelu")).model
    return loaded_model_of(*overrides, model=ExactLookup(spec))


def tokens_seen_once(sequences, last):
    counts = torch.nn.functional.one_hot(torch.tensor(sequences), 100).cumsum(1)
    return (counts[:, -last:] == 1).float()


def latest_token(sequences, last):
    logits = torch.zeros(len(sequences), last, 100)
    for at, tokens in enumerate(torch.tensor(sequences).T):
        logits[range(len(tokens)), :, tokens] = at
    return logits


def test_an_exact_lookup_gets_full_marks():
    loaded = lookup_subject(*FACTS, "seq_len=256")
    recall = measure_recall(loaded, 4).details
    cells = [*recall["copying"], *recall["lookup"]]
    assert len(cells) == 2 + 4 * 3
    assert all(cell["accuracy"] == 1 and cell["loss"] < 1e-6 for cell in cells)
    loaded.model.stretch = 18  # bytes, which reach back to the place
    facts = measure_facts(loaded).metrics
    assert [facts[f"facts/from_context/frequency{n}"] for n in (0, 1, 5)] == [1] * 3
    assert [facts[f"facts/from_weights/frequency{n}"] for n in (0, 1, 5)] == [0.25] * 3


def test_facts_whose_prompt_was_cut_are_no_headline_figure():
    found = measure_facts(lookup_subject(*FACTS))
    assert {key.split("/")[1] for key in found.metrics} == {"from_weights"}
    assert [row["cut"] for row in found.details["results"]] == [0] * 3 + [4] * 3


def test_a_diverged_model_is_not_taken_for_one_at_chance():
    loaded = loaded_model_of()
    loaded.model.norm.weight.data[0] = math.nan
    for measure in (measure_facts, lambda loaded: measure_recall(loaded, 2)):
        with pytest.raises(SatlabError, match="diverged"):
            measure(loaded)


def test_knowing_the_lists_tokens_is_no_copying():
    cells = list(probe_copying(tokens_seen_once, 100, 400, 8))
    assert [cell["accuracy"] for cell in cells] == pytest.approx([c["chance"] for c in cells])
    assert cells[0]["chance"] == pytest.approx((1 / 3 + 1 / 2) / 2)


def test_a_liking_for_recent_tokens_is_no_lookup():
    assert all(c["accuracy"] == c["chance"] for c in probe_lookup(latest_token, 100, 400, 32))


def test_a_random_model_is_at_chance():
    options = ["seq_len=128", "batch.tokens=128", "size.layers=1"]
    loaded = loaded_model_of(*options, model=Transformer(plan_of(*SHAPE, *options).model))
    recall = measure_recall(loaded, 400).details
    for cell in (*recall["copying"], *recall["lookup"]):
        error = math.sqrt(cell["chance"] * (1 - cell["chance"]) / 400)
        assert abs(cell["accuracy"] - cell["chance"]) < 4 * error, cell
    for row in measure_facts(loaded).details["results"]:
        assert abs(row["accuracy"] - 0.25) < 0.1, row


def test_facts_give_full_marks_to_a_reader_or_a_memory_and_chance_otherwise():
    facts = invent(plan_of(*FACTS).config)

    def accuracy(memory, in_prompt):
        def score(texts):
            return [
                Score(float(text[text.rindex("The") :] + answer in memory + text))
                for text, answer in texts
            ]

        return ask(score, facts, in_prompt)["accuracy"]

    assert accuracy("", True) == accuracy(" ".join(map(str, facts)), False) == 1
    assert accuracy("", False) == 0.25


def test_the_invented_facts_never_change():
    facts = invent(plan_of(*FACTS).config)
    assert (str(facts[0]), str(facts[-1])) == (
        "The flag of Sopedur is black.",
        "The flag of Danebeg is brown.",
    )
    assert len({fact.place for fact in invent(plan_of("facts.count=4096").config)}) == 5 * 4096


@pytest.mark.parametrize("steps", [4, 6, 15])
def test_facts_are_planted_as_often_as_is_claimed_on_any_ranks(satlab, steps):
    config = plan_of(*SMALL, *FACTS).config
    corpus = prepare(config)
    planter = Planter(config, corpus.tokenizer)
    batches = TrainingBatches(corpus.sources, 64, 8, 0, None, planter)
    found = Counter()
    for step in range(steps):
        batch = batches.at(step)
        parts = [batches.at(step, rank, 3).inputs for rank in range(3)]
        assert np.array_equal(np.concatenate(parts), batch.inputs)
        found.update(
            re.findall(r"The flag of \w+ is \w+\.", corpus.tokenizer.decode(batch.targets.ravel()))
        )
    counted = [found[str(fact)] for fact in planter.facts]
    assert counted == planter.times_seen(8 * steps).tolist()
    assert (counted == [fact.frequency for fact in planter.facts]) == (steps == 6)


@pytest.mark.slow
def test_a_run_learns_the_facts_that_it_saw_and_no_others(satlab, train):
    options = [
        *FACTS,
        "facts.frequencies=[200]",
        "budget.steps=100",
        "optim=muon",
        "optim.adam_lr=0.02",
    ]
    folder = train(*options, "size.layers=2", "val_every=100")
    assert satlab("eval", f"run={folder}", "measure=facts").code == 0
    unseen, planted = saved(folder, "facts")["results"][:2]
    assert (planted["asked"], planted["times_seen"], planted["accuracy"]) == (
        "from_weights",
        200,
        1,
    )
    assert unseen["accuracy"] < 1
    assert record_of(folder)["definition"]["facts"]["per_tokens"] == 51_200


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("facts.frequencies=[100]", "do not fit"),
        ("seq_len=8", "more than seq_len=8"),
        ("facts.count=5", "multiple of 4"),
        ("facts.frequencies=[2,2]", "repeats"),
    ],
)
def test_facts_that_cannot_be_planted_are_refused(satlab, override, said):
    assert said in satlab("train", *SMALL, *FACTS, override).err
