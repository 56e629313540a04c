"""The test split reaches neither training, nor validation, nor the tokenizer."""

from pathlib import Path

import numpy as np
import pytest

from satlab.errors import SatlabError
from tests.data.helpers import prepared, prose, texts_of, write_jsonl

TEXTS = prose(200)


def both_splits(corpus, source=0):
    return {*texts_of(corpus, "train", source), *texts_of(corpus, "val", source)}


@pytest.mark.parametrize("tokenizer", [["tokenizer=bytes"], ["tokenizer.vocab_size=300"]])
def test_it_is_as_if_the_corpus_had_never_held_it(prepare, tokenizer):
    write_jsonl("clean/a.jsonl", TEXTS[100:])
    write_jsonl("leaky/a.jsonl", TEXTS[50:])
    write_jsonl("leaky/test.jsonl", TEXTS[:100])
    clean = prepare("data=files", "data.path=clean", *tokenizer)
    held = prepare("data=files", "data.path=leaky", "data.test_path=leaky/test.jsonl", *tokenizer)
    assert held.fingerprint == clean.fingerprint
    assert prepared(held).train_tally.skipped == {"in the test split": 50}


def test_its_groups_are_held_out_whole(prepare_files):
    rows = [{"text": text, "book": n // 10} for n, text in enumerate(TEXTS)]
    write_jsonl("a.jsonl", rows[1:])
    write_jsonl("t.jsonl", rows[:1])
    corpus = prepare_files("a.jsonl", "data.group_by=book", "data.test_path=t.jsonl")
    assert both_splits(corpus) == set(TEXTS[10:])


def test_it_is_kept_out_of_every_source_of_a_mixture(prepare, prepare_files):
    write_jsonl("a.jsonl", TEXTS[:100])
    write_jsonl("t.jsonl", TEXTS[90:110])
    documents = ([*text.encode(), 256] for text in TEXTS[100:])
    np.save("b.npy", np.concatenate(list(documents)).astype(np.uint16))
    keys = ["a.name=files", "a.path=a.jsonl", "b.name=tokens", "b.path=b.npy"]
    mix = ["data=mix", "tokenizer=bytes", *(f"data.sources.{key}" for key in keys)]
    corpus = prepare(*mix, "data.test_path=t.jsonl")
    assert both_splits(corpus, 0) == set(TEXTS[:90])
    assert both_splits(corpus, 1) == set(TEXTS[110:])

    write_jsonl("t.jsonl", TEXTS[-1:])
    with pytest.raises(SatlabError, match="validation tokens hold a document"):
        prepare(*mix, "data.test_path=t.jsonl")


def test_a_split_that_overlaps_validation_or_is_empty_is_refused(prepare_files):
    for name, texts in {"a": TEXTS[20:], "v": TEXTS[:10], "t": TEXTS[8:20], "e": [" "]}.items():
        write_jsonl(f"{name}.jsonl", texts)
    with pytest.raises(SatlabError, match="validation set shares 2 documents"):
        prepare_files("a.jsonl", "data.val_path=v.jsonl", "data.test_path=t.jsonl")
    with pytest.raises(SatlabError, match="has no text"):
        prepare_files("a.jsonl", "data.test_path=e.jsonl")
    with pytest.raises(SatlabError, match="test_path names every file"):
        prepare_files("a.jsonl", "data.test_path=a.jsonl")


def test_a_mixture_reads_it_as_it_reads_its_sources(prepare):
    Path("a.txt").write_text("@@@".join(TEXTS[:100]), encoding="utf-8")
    Path("t.txt").write_text("@@@".join(TEXTS[:5]), encoding="utf-8")
    write_jsonl("b.jsonl", TEXTS[100:])
    first = ["data.sources.a={name:files,path:a.txt,separator:@@@}", "tokenizer=bytes"]
    both = [*first, "data.sources.b={name:files,path:b.jsonl}"]
    for keys in ([*first, "data.test_path=t.txt"], [*both, "data.sources.a.test_path=t.txt"]):
        assert both_splits(prepare("data=mix", *keys)) == set(TEXTS[5:100])
    with pytest.raises(SatlabError, match="read with different keys"):
        prepare("data=mix", *both, "data.test_path=t.txt")
