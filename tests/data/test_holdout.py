from pathlib import Path

import pytest

from satlab.data import holdout
from satlab.data.sources import text_formats
from satlab.errors import SatlabError
from tests.data.helpers import ids_of, prepared, prose, texts_of, write_jsonl


@pytest.fixture(params=["within the sample", "beyond the sample"])
def any_size(request, monkeypatch):
    if request.param == "beyond the sample":
        monkeypatch.setattr(holdout, "SAMPLE_BYTES", 20_000)
        monkeypatch.setattr(holdout, "DEFAULT_BYTES", 2_000)


@pytest.mark.parametrize("tokenizer", [["tokenizer=bytes"], ["tokenizer.vocab_size=290"]])
def test_validation_stays_as_max_tokens_grows(prepare, any_size, tokenizer):
    options = ["data=files", f"data.path={write_jsonl('a.jsonl', prose(400))}", *tokenizer]
    small, large = (prepare(*options, f"data.max_tokens={n}") for n in (3000, 30_000))
    whole = prepare(*options)
    assert ids_of(small, "val").tolist() == ids_of(whole, "val").tolist()
    assert small.val_fingerprint == large.val_fingerprint == whole.val_fingerprint
    assert ids_of(large, "train").tolist() == ids_of(whole, "train")[:30_000].tolist()
    assert len({small.fingerprint, large.fingerprint, whole.fingerprint}) == 3


def test_no_copy_of_a_validation_document_is_trained_on(prepare_files, any_size):
    texts = prose(200)
    write_jsonl("data/a.jsonl", texts)
    write_jsonl("data/b.jsonl", texts[::-1])
    corpus = prepare_files("data")
    val = texts_of(corpus, "val")
    assert sorted(texts_of(corpus, "train")) == sorted(2 * [t for t in texts if t not in val])
    assert prepared(corpus).train_tally.skipped == {"copy of a validation document": len(val)}


def test_a_group_lies_on_one_side(prepare_files, any_size):
    books = {text: f"book {n % 40}" for n, text in enumerate(prose(400))}
    path = write_jsonl("a.jsonl", [{"text": text, "book": book} for text, book in books.items()])
    corpus = prepare_files(path, "data.group_by=book")
    train, val = ({books[text] for text in texts_of(corpus, split)} for split in ("train", "val"))
    assert val and not train & val
    assert texts_of(corpus, "train") == [text for text, book in books.items() if book not in val]


def test_a_single_group_is_refused(prepare_files):
    path = write_jsonl("a.jsonl", [{"text": text, "book": 1} for text in prose(50)])
    with pytest.raises(SatlabError, match="no group can be held out"):
        prepare_files(path, "data.group_by=book")


def test_validation_from_its_own_files(prepare_files):
    texts = prose(60)
    write_jsonl("data/train.jsonl", texts[:50])
    write_jsonl("data/valid.jsonl", texts[48:])
    corpus = prepare_files("data", "data.val_path=data/valid.jsonl")
    assert (texts_of(corpus, "train"), texts_of(corpus, "val")) == (texts[:48], texts[48:])
    assert prepare_files("data").fingerprint == corpus.fingerprint


@pytest.mark.parametrize("is_cut_up", [False, True])
@pytest.mark.parametrize("joint", ["\n\n", " ", "_"])
def test_one_file_without_boundaries_still_splits(prepare_files, monkeypatch, joint, is_cut_up):
    if is_cut_up:
        monkeypatch.setattr(text_formats, "MAX_WHOLE_CHARS", 10_000)
        monkeypatch.setattr(text_formats, "PIECE_CHARS", 1000)
    text = joint.join(part.replace(" ", "_") for part in prose(400))
    Path("a.txt").write_text(text, encoding="utf-8")
    corpus = prepare_files("a.txt")
    train, val = texts_of(corpus, "train"), texts_of(corpus, "val")
    assert 0.02 < sum(map(len, val)) / len(text) < 0.05
    assert (len(train) > 1) == is_cut_up
    in_order = sorted(train + val, key=text.index)
    assert "".join(in_order).replace("\n", "") == text.replace("\n", "")
