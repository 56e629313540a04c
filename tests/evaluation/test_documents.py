import math
from pathlib import Path

import pytest
import torch

from satlab.data.sources.text import Document, Position
from satlab.data.unseen import UnseenText
from satlab.evaluation.documents import measure_corpus
from tests.data.helpers import prose, write_jsonl
from tests.evaluation.helpers import BYTES, loaded_model_of, saved


def corpus_of(texts):
    return UnseenText([Document(text, None, Position(0, 0)) for text in texts])


def test_scores_equal_those_of_the_harnesss_own_windows():
    from lm_eval.utils import get_rolling_token_windows

    texts = ["x", "sixteen bytes ok", "seventeen bytes !", "a café\nat  dawn, " * 4 + "über"]
    loaded, nats = loaded_model_of(), 0.0
    for text in texts:
        for inputs, targets in get_rolling_token_windows(
            list(text.encode()), BYTES.separator, 16, 1
        ):
            log_probs = loaded.model(torch.tensor([inputs]))[0, -len(targets) :].log_softmax(-1)
            nats -= log_probs[range(len(targets)), targets].sum().item()
    size, words = 1 + 16 + 17 + 4 * 18 + 5, 1 + 3 + 3 + 17
    assert measure_corpus(loaded, "in/a.txt", corpus_of(texts)).metrics == pytest.approx(
        {
            "corpus/a.txt/loss": nats / size,
            "corpus/a.txt/bits_per_byte": nats / math.log(2) / size,
            "corpus/a.txt/word_perplexity": math.exp(nats / words),
        },
        rel=1e-9,
    )


def test_text_without_spaces_has_bits_per_byte_but_no_word_perplexity():
    metrics = measure_corpus(loaded_model_of(), "zh", corpus_of(["春眠不觉晓" * 20])).metrics
    assert list(metrics) == ["corpus/zh/loss", "corpus/zh/bits_per_byte"]


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_the_test_split_is_scored_by_eval_alone_and_compared(satlab, train):
    texts = prose(3, words=20)
    write_jsonl("test.jsonl", texts)
    first = train("data.test_path=test.jsonl")
    second = train("data.test_path=test.jsonl", "arch=satformer")
    assert "test_" not in (first / "metrics.jsonl").read_text()
    assert "test_word_perplexity" in satlab("eval", "study=default").out
    first_loss, second_loss = (
        saved(run, "test")["metrics"]["test_loss"] for run in (first, second)
    )
    assert f"{second_loss - first_loss:+.4f}" in satlab("compare", "metric=test_loss").out

    Path("same.csv").write_text("id,body\n" + "".join(f"1,{text}\n" for text in texts), "utf-8")
    assert "no column 'text'" in satlab("eval", f"run={first}", "corpus=same.csv").err
    assert satlab("eval", f"run={first}", "corpus=same.csv", "data.column=body").code == 0
    assert saved(first, "corpus-same.csv")["metrics"]["corpus/same.csv/loss"] == first_loss
    Path("other").mkdir()
    Path("other/same.csv").write_text("text\nanother text\n")
    assert "has the same name" in satlab("eval", f"run={first}", "corpus=other/same.csv").err


def test_a_test_split_that_has_come_to_hold_training_text_is_refused(satlab, train):
    write_jsonl("a.jsonl", prose(100))
    write_jsonl("test.jsonl", prose(2, seed=1))
    folder = train("data=files", "data.path=a.jsonl", "data.test_path=test.jsonl")
    write_jsonl("test.jsonl", prose(2))
    assert "may overlap" in satlab("eval", f"run={folder}", "measure=test").err
    assert "has no test split" in satlab("eval", f"run={train()}", "measure=test").err
