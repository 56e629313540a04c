import gzip
import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from satlab.distill.pairs import bitext as bitext_module
from satlab.distill.pairs.batches import Sentences
from satlab.distill.pairs.bitext import load_bitext, prepare_pairs
from satlab.distill.pairs.words import UNKNOWN, Vocabulary
from satlab.distill.spec.config import Pairs
from satlab.errors import SatlabError

SOURCES = [f"Größe {n}, bitte." for n in range(40)]
TARGETS = [f"Size {n}, please." for n in range(40)]
CLEAN_TARGET = "\n".join(TARGETS).encode()


@pytest.fixture
def read(tmp_path):
    def call(source, target=CLEAN_TARGET, name="a.de", **options):
        (tmp_path / name).write_bytes(source)
        (tmp_path / "a.en").write_bytes(target)
        files = {"source": str(tmp_path / name), "target": str(tmp_path / "a.en")}
        pairs = Pairs(**{"name": "files", "max_length": 8, **files, **options})
        return load_bitext(prepare_pairs(pairs, str(tmp_path)))

    return call


def everything(bitext):
    return sorted([*bitext.train.pairs, *bitext.val.pairs, *bitext.test.pairs])


CLEAN = "\n".join(SOURCES) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN + "\n\r\n",
        unicodedata.normalize("NFD", CLEAN),
        *(
            CLEAN.replace(" bitte", f"{sign}bitte")
            for sign in "\t\u2028\u2029\x85\x0b\x0c\x1c\r\xa0"
        ),
    ],
    ids=range(14),
)
def test_a_file_as_it_is_saved_gives_what_a_clean_one_gives(read, text):
    found = read(text.encode())
    assert everything(found) == sorted(zip(SOURCES, TARGETS, strict=True))
    assert found.fingerprint == read(CLEAN.encode()).fingerprint


def test_other_encodings_and_compression_are_read(read):
    clean = read(CLEAN.encode()).fingerprint
    assert read(gzip.compress(CLEAN.encode()), name="a.de.gz").fingerprint == clean
    both = (text.encode("utf-16") for text in (CLEAN, "\n".join(TARGETS)))
    assert read(*both, encoding="utf-16").fingerprint == clean


def test_empty_and_long_lines_are_counted_and_shift_nothing(read):
    sources = ["", *SOURCES[1:9], "eins " * 8, *SOURCES[10:-1], " "]
    found = read(("\n".join(sources) + "\n").encode())
    kept = [
        pair for n, pair in enumerate(zip(SOURCES, TARGETS, strict=True)) if n not in (0, 9, 39)
    ]
    assert everything(found) == sorted(kept)
    summary = " ".join(found.summary())
    assert "1 over the length limit" in summary and "2 with an empty side" in summary


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("\n", "\n\n", 1).encode(), r"a.de has 41 lines, and .*a.en has 40"),
        (CLEAN.replace("Größe 7, bitte.\n", "").encode() + b"\n\n", "a.de has 41 lines"),
        (b"", "a.de has 0 lines"),
        (CLEAN.encode("cp1252"), "not text in utf-8.*pairs.encoding"),
        (CLEAN.replace("öß", "").encode("utf-16-le"), "NUL characters"),
        (CLEAN.replace("\n", "\r").encode(), "CR alone"),
        (CLEAN.replace("bitte", "a b c d e").encode(), "No training pair.*raise pairs.max_length"),
    ],
    ids=range(7),
)
def test_an_ambiguous_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(SatlabError, match=message):
        read(content)


def test_held_out_sentences_have_no_copy_in_training(read):
    found = read((CLEAN * 2).encode(), "\n".join(TARGETS * 2).encode())
    train, val, test = (
        {s for s, _ in split.pairs} for split in (found.train, found.val, found.test)
    )
    assert val and test and len(train) + len(val) + len(test) == 40


@pytest.mark.parametrize("is_nested", [True, False])
def test_a_translation_set_is_read_through_datasets(tmp_path, is_nested):
    rows = [{"de": a, "en": b} for a, b in zip(SOURCES, TARGETS, strict=True)]
    for split, own in {"train": rows[4:], "validation": rows[:2], "test": rows[2:4]}.items():
        path = tmp_path / "set/de-en" / split / "0000.jsonl"
        path.parent.mkdir(parents=True)
        path.write_text("\n".join(json.dumps({"translation": r} if is_nested else r) for r in own))
    options = {"name": "hf", "path": str(tmp_path / "set"), "folder": "de-en", "max_length": 8}
    found = load_bitext(prepare_pairs(Pairs(**options, source="en", target="de"), str(tmp_path)))
    assert found.test.pairs == list(zip(TARGETS[2:4], SOURCES[2:4], strict=True))
    assert (len(found.train.pairs), len(found.val.pairs)) == (36, 2)
    with pytest.raises(SatlabError, match=r"has no fr\. Known: de, en"):
        prepare_pairs(Pairs(**options, source="en", target="fr"), str(tmp_path))


@settings(max_examples=60)
@given(st.text(max_size=30))
def test_words_give_the_sentence_back(text):
    sentence = " ".join(text.split())
    words = Vocabulary.learn([sentence], 1)
    assert words.decode(words.encode(sentence)) == sentence


def test_an_unknown_word_matches_no_reference():
    words = Vocabulary.learn(["a a b"], 2)
    assert words.encode("b")[0] == UNKNOWN
    assert words.decode(words.encode("a b a")) == "a \ufffd a"


def test_an_epoch_has_each_pair_once_and_a_step_needs_no_earlier_one(read):
    bitext = read("\n".join(f"{n} " * (1 + n % 7) for n in range(40)).encode())
    sentences, again = (Sentences(bitext, bitext.train.pairs) for _ in range(2))
    count, everyone = sentences.batches_in_epoch(24), list(range(36))
    steps = [sentences.of_like_length(step, 24, 0) for step in range(2 * count)]
    first, second = (np.concatenate(epoch).tolist() for epoch in (steps[:count], steps[count:]))
    assert sorted(first) == sorted(second) == everyone and first != second
    assert all(side.size <= 24 for rows in steps for side in sentences.take(rows))
    assert again.of_like_length(count + 1, 24, 0).tolist() == steps[count + 1].tolist()
    assert sorted(np.concatenate([sentences.at_random(n, 9, 0) for n in range(4, 8)])) == everyone


def test_given_splits_share_no_sentence(read, tmp_path):
    files = {}
    for split, rows in {"val": slice(0, 6), "test": slice(4, 9)}.items():
        for side, sentences in {"source": SOURCES, "target": TARGETS}.items():
            (path := tmp_path / f"{split}.{side}").write_text("\r\n".join(sentences[rows]), "utf-8")
            files[f"{split}_{side}"] = str(path)
    bitext, pairs = read(CLEAN.encode(), **files), list(zip(SOURCES, TARGETS, strict=True))
    splits = [bitext.val.pairs, bitext.test.pairs, bitext.train.pairs]
    assert splits == [pairs[:4], pairs[4:9], pairs[9:]]
    assert "Training: 31 pairs; 9 with a held-out sentence left out." in bitext.summary()


@pytest.mark.parametrize(("copied", "is_kept"), [(0, True), (1, False)])
def test_a_study_keeps_its_stored_pairs_unless_they_leak(tmp_path, monkeypatch, copied, is_kept):
    options = Pairs(name="generated", max_length=12)
    with monkeypatch.context() as released:
        released.setattr(bitext_module, "PAIRS_FORMAT", 1)
        path = prepare_pairs(options, str(tmp_path))
    stored = json.loads(path.read_text())
    stored["train"]["pairs"] += stored["test"]["pairs"] * copied
    path.write_text(json.dumps(stored))
    in_study = [load_bitext(path).fingerprint]
    assert (prepare_pairs(options, str(tmp_path), in_study) == path) == is_kept
    assert prepare_pairs(options, str(tmp_path)) != path
