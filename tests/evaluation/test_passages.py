"""What the model is shown of a retrieval task's long passage. A token is a byte here."""

from pathlib import Path

import datasets
import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from satlab.evaluation.benchmarks import catalogue
from satlab.evaluation.benchmarks.adapter import Adapter
from satlab.evaluation.benchmarks.passages import cut_passage
from satlab.evaluation.benchmarks.scores import measure_task
from tests.evaluation.helpers import loaded_model_of
from tests.evaluation.test_benchmarks import serve

ROOM = 128 - 48
BEFORE, AFTER = "abcdefghij" * 20, "klmnopqrst" * 20
PASSAGE = f"{BEFORE}(city)Oslo{AFTER}"
SUMMARY = "\n\nSummary of information above...\nCity:"
CLOZE = {"context": PASSAGE, "question": "It is", "answers": ["Christiania", "oslo"]}
FIELD = {"key": "city", "value": "Oslo"}
# Each task's item, its question, and the slice of the passage that stays before that.
CASES = {
    "triviaqa_passage": (CLOZE, ". It is", slice(0, 73)),
    "drop_passage": (CLOZE, ". It is", slice(0, 73)),
    "nq_passage": (CLOZE, ". It is", slice(206 - 36, 206 + 37)),
    "fda": (FIELD | {"text": f"{PASSAGE} City:"}, " City:", slice(201 - 37, 201 + 37)),
    "swde": (FIELD | {"text": PASSAGE + SUMMARY}, SUMMARY, slice(201 - 20, 201 + 21)),
    "squad_completion": (
        {"text": f"{PASSAGE} St. Olav is in", "context": PASSAGE, "value": "Oslo"},
        " St. Olav is in",
        slice(206 - 24, 206 + 25),  # Its answer takes half of the context.
    ),
}


@pytest.mark.parametrize("task", CASES)
def test_a_long_passage_is_cut_as_published_and_its_scores_say_so(task, tmp_path, monkeypatch):
    def only_this_task(include_path, include_defaults=True):
        theirs = [Path(lm_eval.__file__).parent / "tasks" / task] if include_defaults else []
        return TaskManager(None, [*include_path, *theirs], False)

    def note_prompts(self, prompts, *_):
        shown.extend(prompts)
        return [("", True)] * len(prompts)

    (item, question, kept), shown = CASES[task], []
    sets = ("_triviaqa", "_drop", "_nq_2048", "-fda", "-swde-v2", "-squad")
    serve(monkeypatch, {f"hazyresearch/based{name}": [item] for name in sets})
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr(catalogue, "TaskManager", only_this_task)
    monkeypatch.setattr(Adapter, "_answer", note_prompts)
    loaded = loaded_model_of("seq_len=128", "batch.tokens=128")
    details = measure_task(loaded, catalogue.Catalogue([task], None), task, None, None).details
    assert shown == [loaded.encode(PASSAGE[kept] + question)]
    assert details["scores"][0]["cut"] == 1
    assert details["versions"][task].endswith("+passage-cut")


def cut(task, item, examples=""):
    kept = cut_passage(task, item, examples + item["text"], lambda text: list(text.encode()), ROOM)
    return kept and bytes(kept).decode()


def test_the_window_holds_the_answer_wherever_that_stands():
    far_from_its_key = FIELD | {"text": f"city{BEFORE}Oslo{AFTER} City:"}
    assert cut("fda", far_from_its_key) == f"{BEFORE[-37:]}Oslo{AFTER[:33]} City:"
    first = {"text": f"Oslo{AFTER}. It is", "value": "Oslo"}
    assert cut("squad_completion", first, "An example. ") == f"Oslo{AFTER[:70]} It is"
    last = {"text": f"{BEFORE}Oslo. It is", "value": "Oslo"}
    assert cut("squad_completion", last) == f"{BEFORE[-37:]}Oslo. It is"
    long = {"text": f"{BEFORE}{'Oslo' * 15}{AFTER}. It is", "value": "Oslo" * 15}
    assert cut("squad_completion", long) == f"{BEFORE[-14:]}{'Oslo' * 15} It is"


def test_other_prompts_keep_their_end():
    item = CASES["fda"][0]
    assert cut("another_task", item) is None
    assert cut("fda", {"text": item["text"]}) is None
    assert cut("fda", item | {"value": "Bern"}) is None
    assert cut("fda", FIELD | {"text": "Oslo. City:"}, examples=BEFORE) is None
    assert cut("squad_completion", {"text": f"Oslo. {AFTER}", "value": "Oslo"}) is None
