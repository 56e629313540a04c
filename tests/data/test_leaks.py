"""Held-out text that stands inside other documents is cut out of them."""

import random
import textwrap
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from satlab.data import text_job, token_job, writer
from satlab.data.excision import Excision
from satlab.data.sources import text_formats
from satlab.errors import SatlabError
from tests.data.helpers import ids_of, prepared, prose, texts_of, write_jsonl
from tests.data.test_token_files import ids_for
from tests.helpers import contents_of

TEXTS = prose(40)
VAL = " ".join(prose(3, seed=1)).upper()
LICENCE = " ".join(prose(2, seed=2)).title()
GIVEN = "data.val_path=val.jsonl"


def ink(*texts):
    return "".join("".join(texts).replace("\ufeff", "").split())


@pytest.fixture
def trained_on(prepare_files):
    def call(train, val, *overrides):
        write_jsonl("val.jsonl", val)
        return texts_of(prepare_files(write_jsonl("a.jsonl", train), GIVEN, *overrides), "train")

    return call


@pytest.mark.parametrize(
    "copy",
    [VAL, textwrap.fill(VAL).replace("\n", "\r\n  "), VAL.replace(" ", "\xa0\ufeff"), ink(VAL)],
    ids=["equal", "wrapped", "wide spaces", "no spaces"],
)
def test_the_stretch_goes_and_the_rest_of_its_document_stays(trained_on, copy):
    assert trained_on([f"{TEXTS[0]}{copy}{TEXTS[1]}", TEXTS[2]], [VAL]) == TEXTS[:3]


def test_the_summary_says_how_much_went(satlab):
    Path("a.txt").write_bytes(f"{TEXTS[0]}\r\n{VAL}".encode())
    write_jsonl("val.jsonl", [VAL])
    keys = [
        "data=files",
        "data.path=a.txt",
        GIVEN,
        "tokenizer=bytes",
        "seq_len=8",
        "batch.tokens=8",
    ]
    out = satlab("prepare", *keys).out
    assert f"Cut out of training: {len(VAL.encode()) + 1} bytes (7" in out
    assert "No document was skipped" not in out


def test_a_piece_of_a_validation_document_goes_and_a_phrase_stays(trained_on):
    assert trained_on([TEXTS[0], VAL[100:500], TEXTS[1], VAL[:150]], [VAL]) == [
        *TEXTS[:2],
        VAL[:150],
    ]


def test_text_without_spaces_is_cut_between_characters(trained_on):
    draws = random.Random(0)
    first, held, last = (
        "".join(chr(draws.randrange(0x4E00, 0x9FA5)) for _ in range(70)) for _ in "abc"
    )
    # These two begin with the same two bytes.
    assert trained_on([f"{first}{held}丁{last}"], [f"{held}七"]) == [first, last]


def test_short_documents_are_found_where_they_follow_each_other(trained_on, monkeypatch):
    monkeypatch.setattr(text_job, "BATCH_DOCUMENTS", 13)
    lines = prose(60, words=5)
    as_one = trained_on(["\n".join(lines)], lines[20:40])
    assert as_one == ["\n".join(lines[:20]), "\n".join(lines[40:])]
    assert trained_on(lines, ["\n".join(lines[21:41])]) == lines[:21] + lines[41:]


def test_a_long_file_loses_the_stretch_wherever_it_is_divided(prepare_files, monkeypatch):
    monkeypatch.setattr(text_formats, "MAX_WHOLE_CHARS", 2000)
    monkeypatch.setattr(text_formats, "PIECE_CHARS", 150)
    monkeypatch.setattr(text_job, "BATCH_CHARS", 400)
    Path("a.txt").write_text(" ".join([*TEXTS[:9], VAL, *TEXTS[9:]]), encoding="utf-8")
    write_jsonl("val.jsonl", [VAL])
    train = ink(*texts_of(prepare_files("a.txt", GIVEN), "train"))
    assert train.startswith(ink(*TEXTS[:9])) and train.endswith(ink(*TEXTS[9:]))
    assert len(train) < len(ink(*TEXTS)) + 2 * 16


def test_the_automatic_split_is_held_out_of_documents_that_quote_it(prepare_files):
    chained = [f"{text} {following}" for text, following in pairwise(TEXTS)]
    corpus = prepare_files(write_jsonl("a.jsonl", chained))
    train, val = texts_of(corpus, "train"), texts_of(corpus, "val")
    assert [text for text in TEXTS if text not in " ".join(train)] == [
        text for text in TEXTS if text in " ".join(val)
    ]
    assert prepared(corpus).train_tally.cut > 200


def test_the_tokenizer_is_as_if_the_corpus_had_never_held_it(prepare):
    write_jsonl("val.jsonl", [VAL])
    write_jsonl("clean.jsonl", TEXTS[:4])
    write_jsonl("leaky.jsonl", [f"{TEXTS[0]}\n{VAL}\n{TEXTS[1]}", TEXTS[2] + VAL, TEXTS[3]])
    clean, leaky = (
        prepare("data=files", f"data.path={name}.jsonl", GIVEN, "tokenizer.vocab_size=290")
        for name in ("clean", "leaky")
    )
    assert leaky.fingerprint == clean.fingerprint


@pytest.mark.parametrize("held_out", [1, 3])
def test_boilerplate_stays_and_a_leak_beside_it_goes(prepare_files, trained_on, held_out):
    files = [f"{LICENCE}\n{'=' * 300}\n{text}" for text in TEXTS]
    val = files[:held_out] + [LICENCE] * (held_out > 1)
    assert trained_on(files[3:], val) == files[3:]
    assert "is boilerplate" in prepared(prepare_files("a.jsonl", GIVEN)).notes[-1]
    assert trained_on([*files[3:], f"Quote:{TEXTS[0]}"], val) == [*files[3:], "Quote:"]


def test_a_templates_own_words_stay(prepare_files):
    rows = [{"question": text, "answer": len(text) % 2} for text in prose(300, words=6)]
    path = write_jsonl("a.jsonl", rows)
    corpus = prepare_files(path, f"data.template='{LICENCE} {{question}} {TEXTS[0]} {{answer}}'")
    assert len(texts_of(corpus, "train") + texts_of(corpus, "val")) == 300
    assert prepared(corpus).train_tally.cut == 0


def test_a_validation_document_is_no_boilerplate_however_often_it_is_copied(trained_on):
    assert trained_on([text + VAL for text in TEXTS], [VAL]) == TEXTS


@pytest.mark.parametrize(
    ("val", "quotes"),
    [
        (["Scene 1:" + VAL], 10),
        (["Scene 1:" + VAL], 40),
        ([VAL, VAL], 40),
        (["Scene 1:" + VAL, "Scene 2:" + VAL], 10),
        ([f"{LICENCE}:{VAL}"], 10),
    ],
    ids=["titled", "titled, in all", "twice", "twice titled", "most of it"],
)
def test_most_of_a_validation_document_is_no_boilerplate(val, quotes):
    train = [text + VAL * (number < quotes) for number, text in enumerate(TEXTS)]
    remains = Excision(val, [train]).cut([text.encode() for text in train])
    assert remains == {number: [TEXTS[number]] for number in range(quotes)}


@pytest.mark.parametrize(("stride", "val_stride"), [(200, 1000), (200, 200), (20, 500)])
def test_overlapping_chunks_are_no_boilerplate(stride, val_stride):
    whole = "".join(random.Random(0).choices("abcdefghij", k=14_000))
    train = [whole[at : at + 2000] for at in range(0, 12_000, stride)]
    val = [whole[at : at + 2000] for at in range(4000, 9001, val_stride)]
    assert Excision(val, [train]).cut([whole.encode()]) == {0: [whole[:4000], whole[11_000:]]}


def test_each_of_many_templates_stays_where_very_many_documents_have_it():
    templates = [text.title() for text in prose(5, words=80, seed=3)]
    rows = [templates[number % 5] + text for number, text in enumerate(prose(400, words=15))]
    assert Excision(rows[:7], [rows[7:]]).cut([row.encode() for row in rows[7:]]) == {}


def test_the_test_split_is_cut_out_of_training_and_validation(prepare_files):
    Path("a.txt").write_text("\n".join([*TEXTS, VAL]), encoding="utf-8")
    write_jsonl("t.jsonl", [VAL])
    corpus = prepare_files("a.txt", "data.test_path=t.jsonl")
    assert ink(*texts_of(corpus, "train"), *texts_of(corpus, "val")) == ink(*TEXTS)

    write_jsonl("val.jsonl", [f"Own words.{VAL}"])
    corpus = prepare_files("a.txt", "data.test_path=t.jsonl", GIVEN)
    assert (texts_of(corpus, "train"), texts_of(corpus, "val")) == (
        ["\n".join(TEXTS)],
        ["Own words."],
    )
    write_jsonl("val.jsonl", [VAL[10:]])
    with pytest.raises(SatlabError, match=r"All of the validation text is in data\.test_path"):
        prepare_files("a.txt", "data.test_path=t.jsonl", GIVEN)


def test_no_source_of_a_mixture_trains_on_a_stretch_of_another(prepare):
    write_jsonl("a.jsonl", [TEXTS[0] + LICENCE])
    write_jsonl("val.jsonl", [VAL])
    np.save("b_train", ids_for([TEXTS[1] + VAL, TEXTS[2]]))
    np.save("b_val", ids_for([LICENCE]))
    sources = ["a={name:files,path:a.jsonl,val_path:val.jsonl}", "b={name:tokens,path:b_*}"]
    corpus = prepare("data=mix", "tokenizer=bytes", *(f"data.sources.{own}" for own in sources))
    assert [texts_of(corpus, "train", source) for source in (0, 1)] == [TEXTS[:1], TEXTS[1:3]]


def test_a_streams_validation_split_is_cut_out_of_its_training_split(prepare):
    write_jsonl("copy/train.jsonl", [TEXTS[0] + VAL, TEXTS[1]])
    write_jsonl("copy/validation.jsonl", [VAL])
    corpus = prepare("data=hf", "data.path=copy", "data.val_split=validation", "tokenizer=bytes")
    assert texts_of(corpus, "train") == TEXTS[:2]


@pytest.mark.parametrize("block", [100, 10**6])
def test_validation_tokens_are_cut_out_of_training_tokens(prepare, monkeypatch, block):
    monkeypatch.setattr(token_job, "BLOCK_TOKENS", block)
    ids = ids_for(TEXTS)[:-1]
    ids = ids[ids != 256]
    np.save("train", ids)
    np.save("val", ids[3000:5000])
    keys = ["data=tokens", "data.path=train.npy", "tokenizer=bytes", "data.val_path=val.npy"]
    corpus = prepare(*keys)
    assert ids_of(corpus, "train").tolist() == [*ids[:3000], *ids[5000:]]
    assert prepared(corpus).train_tally.cut == 2000

    np.save("val", ids_for([LICENCE + VAL]))
    write_jsonl("t.jsonl", [VAL])
    assert texts_of(prepare(*keys, "data.test_path=t.jsonl"), "val") == [LICENCE]


def test_boilerplate_among_tokens_stays_beside_a_whole_copy(prepare):
    files = [LICENCE + text for text in TEXTS]
    np.save("train", ids_for(files))
    np.save("val", ids_for([files[5], files[20]]))
    corpus = prepare("data=tokens", "data.path=*.npy", "tokenizer=bytes")
    assert texts_of(corpus, "train") == files[:5] + files[6:20] + files[21:]
    assert prepared(corpus).train_tally.cut == 0


def test_neither_workers_nor_a_stop_inside_a_stretch_change_the_result(prepare_files, monkeypatch):
    monkeypatch.setattr(text_job, "BATCH_DOCUMENTS", 8)
    monkeypatch.setattr(text_job, "SECONDS_BETWEEN_SAVES", 0)
    lines = prose(12, words=9)
    write_jsonl("a.jsonl", lines)
    write_jsonl("val.jsonl", [" ".join(lines[2:9])])
    whole = prepare_files("a.jsonl", GIVEN, "data.workers=1", cache="whole")
    assert texts_of(whole, "train") == lines[:2] + lines[9:]
    write, calls = writer.ShardWriter.write, iter(range(2))

    def write_until_full(self, ids):
        if next(calls, None) is None:
            raise OSError("The disk is full.")
        write(self, ids)

    with monkeypatch.context() as patch, pytest.raises(SatlabError, match="resumes"):
        patch.setattr(writer.ShardWriter, "write", write_until_full)
        prepare_files("a.jsonl", GIVEN)
    resumed = prepare_files("a.jsonl", GIVEN, "data.workers=5")
    assert contents_of(resumed.folder) == contents_of(whole.folder)
