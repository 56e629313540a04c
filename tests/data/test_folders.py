"""Folders as people keep them: with splits, links, and satlab's own output."""

import shutil
from pathlib import Path

import pytest

from satlab.data.paths import by_split
from tests.data.helpers import prepared, prose, texts_of, write_jsonl
from tests.helpers import SMALL, press_ctrl_c, record_of

TRAIN, VAL, TEST = (prose(40, seed=seed) for seed in range(3))
FILES = ["data=files", "data.path=corpus"]


@pytest.mark.parametrize(
    "names",
    [
        ("train", "valid", "test"),
        ("wiki.train", "wiki.dev", "wiki.test"),
        ("train/test_cases", "validation/0", "test/train_tickets"),
    ],
)
def test_splits_are_known_by_their_names(prepare_files, names):
    for name, texts in zip(names, (TRAIN, VAL, TEST), strict=True):
        write_jsonl(f"corpus/{name}.jsonl", texts)
    for path in ("corpus", "corpus/**/*.jsonl"):
        corpus = prepare_files(path)
        assert (texts_of(corpus, "train"), texts_of(corpus, "val")) == (TRAIN, VAL)
    assert all(f"{name}.jsonl" in prepared(corpus).notes[0] for name in names)
    given = prepare_files("corpus", f"data.val_path=corpus/{names[2]}.jsonl")
    assert (texts_of(given, "train"), texts_of(given, "val")) == (TRAIN, TEST)


def test_plain_names_count_among_any_number_of_others(prepare_files):
    for number, name in enumerate(["train", "valid", "test", "a", "b", "c", "d"]):
        write_jsonl(f"corpus/{name}.jsonl", prose(40, seed=number))
    corpus = prepare_files("corpus")
    assert (len(texts_of(corpus, "train")), texts_of(corpus, "val")) == (200, VAL)


@pytest.mark.parametrize(
    ("name", "split"),
    [("dev-test", "val"), ("test-corpus_train", "train"), ("train_test_split/test", "test")],
)
def test_a_name_with_two_such_words_still_has_a_split(name, split):
    assert by_split([Path(name), Path("other")])[split] == [Path(name)]


def test_a_few_titles_with_such_words_name_no_split(prepare_files):
    for number, name in enumerate(["night_train", "test_of_time", "emma", "kim", "she"]):
        write_jsonl(f"corpus/{name}.jsonl", prose(20, seed=number))
    corpus = prepare_files("corpus")
    assert len(texts_of(corpus, "train") + texts_of(corpus, "val")) == 100
    assert "Training also reads test_of_time.jsonl" in prepared(corpus).notes[0]


def test_a_file_is_read_once_however_many_links_lead_to_it(prepare_files):
    write_jsonl("corpus/v1/a.jsonl", TRAIN)
    clean = prepare_files("corpus").fingerprint
    for link, target in {
        "latest": "v1",
        "here": ".",
        "v1/up": "..",
        "a.jsonl": "v1/a.jsonl",
    }.items():
        Path("corpus", link).symlink_to(target)
    for path in ("corpus", "corpus/**/*.jsonl", "corpus/*"):
        assert prepare_files(path).fingerprint == clean
    Path("corpus/more").symlink_to(write_jsonl("outside/b.jsonl", VAL).parent.absolute())
    corpus = prepare_files("corpus")
    assert sorted(texts_of(corpus, "train") + texts_of(corpus, "val")) == sorted(TRAIN + VAL)


def test_the_working_folder_is_the_same_corpus_after_a_run(satlab, train):
    write_jsonl("a.jsonl", TRAIN)
    keys = ["data=files", "data.path=.", "cache_dir=cache"]
    train(*keys)
    assert satlab("compare", "baseline=vanilla", "out=figures").code == 0
    assert "Skipping" in satlab("train", *SMALL, *keys).out


def test_a_run_outlives_an_edit_of_its_corpus(satlab, train, after_step):
    write_jsonl("corpus/a.jsonl", TRAIN)
    after_step(3, press_ctrl_c)
    folder = train(*FILES, code=130)
    write_jsonl("corpus/a.jsonl", VAL)
    assert f"satlab train run={folder}" in satlab("train", *SMALL, *FILES).out
    assert "From step 3 on" in satlab("train", f"run={folder}").out
    assert record_of(folder)["status"] == "finished"


def test_another_runs_tokenizer_is_refused(satlab, train):
    write_jsonl("corpus/a.jsonl", prose(200))
    own, other = train(), train(*FILES)
    shutil.copy(other / "tokenizer.json", own)
    for _ in ("with the hash in its record", "and without, as in format 1"):
        assert "is not the tokenizer" in satlab("generate", f"run={own}").err
        record = own / "run.json"
        record.write_text(record.read_text().replace("tokenizer_sha256", "other"))
