import shutil
from pathlib import Path

import numpy as np
import pytest

from satlab.data import migrate
from satlab.data.corpus import Corpus
from satlab.data.migrate import leaked_share, released_corpus
from satlab.data.paths import identify_files, stamp
from satlab.data.prepare import prepare
from satlab.data.sources import stdlib, token_files
from satlab.data.stretches import HeldOutIndex
from satlab.data.tokenizers.obtain import identify
from satlab.files import digest
from tests.data.helpers import prose, texts_of, write_jsonl
from tests.data.test_token_files import WRITERS, ids_for
from tests.helpers import ROOT, contents_of, plan_of
from tests.test_stored_formats import write_library

TEXTS = prose(40)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config_of(keys):
    return plan_of(f"{keys} cache_dir=cache").config


def as_released(config, source):
    """Prepare it, and give it the name that format 1 gave a source of this description."""
    name = config.data.name
    key = digest([1, {name: {"name": name, **source}}, identify(config.tokenizer)])[:16]
    folder = prepare(config).folder
    return folder.rename(folder.with_name(f"{name}-{key}"))


def test_a_released_folder_is_found_by_its_config_and_never_used_anew(monkeypatch):
    shutil.copytree(ROOT / "tests/stored/format1/cache", "cache")
    library = write_library(Path("library"))
    monkeypatch.setattr(stdlib, "library_root", lambda: library)
    config = config_of("tokenizer.vocab_size=270")
    released = released_corpus(config)
    assert released.folder.name == "stdlib-465c1636363c8032"
    assert leaked_share(released, config) == 0
    assert released_corpus(config_of("tokenizer.vocab_size=271")) is None
    anew = prepare(config)
    assert anew.folder != released.folder
    assert anew.fingerprint == released.fingerprint


def test_a_table_is_found_until_it_changes():
    path = Path("a.csv").absolute()
    path.write_text("\n".join(["text", *TEXTS]), encoding="utf-8")
    config = config_of("data=files data.path=a.csv tokenizer=bytes")
    files = [[str(path)], identify_files([path])]
    folder = as_released(config, {"path": str(path), "rules": 2, "path files": files})
    assert released_corpus(config).folder == folder
    path.write_text("\n".join(["text", *TEXTS[1:]]), encoding="utf-8")
    assert released_corpus(config) is None


@pytest.mark.parametrize("layout", ["llm.c", "lit-llama"])
def test_a_folder_with_a_header_among_its_tokens_is_not_found(monkeypatch, layout):
    WRITERS[layout]("a", ids_for(TEXTS))
    path, config = (
        Path("a.bin").absolute(),
        config_of("data=tokens data.path=a.bin tokenizer=bytes"),
    )
    describe = token_files.describe_shard

    def describe_as_released(*arguments):
        shard = describe(*arguments)
        if layout == "lit-llama":  # The bytes' vocabulary has only the header's last ids.
            return shard.model_copy(update={"offset": 20, "tokens": shard.tokens + 2})
        return shard

    monkeypatch.setattr("satlab.data.token_job.describe_shard", describe_as_released)
    as_released(config, {"path": str(path), "rules": 2, "files": [[[str(path), stamp(path)]], []]})
    assert (released_corpus(config) is None) == (layout == "lit-llama")


def leaky_corpus(monkeypatch, keys):
    config = config_of(f"{keys} tokenizer=bytes")
    with monkeypatch.context() as patch:
        patch.setattr(HeldOutIndex, "find", lambda self, text: [])
        return prepare(config), config


def test_the_leaked_share_is_measured_once_and_leaves_the_folder_as_it_is(monkeypatch):
    write_jsonl("a.jsonl", ["\n".join(TEXTS[:11]).replace(" ", "  ")])
    write_jsonl("val.jsonl", TEXTS[10:14])
    corpus, config = leaky_corpus(
        monkeypatch, "data=files data.path=a.jsonl data.val_path=val.jsonl"
    )
    before = contents_of(corpus.folder)

    def refuse(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(migrate, "write_json", refuse)
        share = leaked_share(corpus, config)
    sizes = [len(text.replace(" ", "").encode()) for text in TEXTS[10:14]]
    assert share == sizes[0] / sum(sizes) == leaked_share(corpus, config)
    monkeypatch.setattr(migrate, "_measure", refuse)
    assert leaked_share(Corpus(corpus.folder, config.data.weights), config) == share
    assert contents_of(corpus.folder) == before


def test_a_leaked_test_split_counts_whatever_the_size_of_validation(monkeypatch):
    np.save("train", ids_for([" ".join(TEXTS[:10])]))
    np.save("val", ids_for(TEXTS[10:]))
    write_jsonl("t.jsonl", [" ".join(TEXTS[2:6])])
    corpus, config = leaky_corpus(monkeypatch, "data=tokens data.path=*.npy data.test_path=t.jsonl")
    assert leaked_share(corpus, config) == pytest.approx(1, abs=0.01)


def test_a_given_tokenizer_gives_the_validation_tokens_that_it_gave_before():
    write_jsonl("a.jsonl", TEXTS)
    config = config_of("data=files data.path=a.jsonl data.val_tokens=300 tokenizer.vocab_size=280")
    first = prepare(config)
    assert prepare(config, first.tokenizer).fingerprint == first.fingerprint
    write_jsonl("b.jsonl", [text.upper() for text in TEXTS])
    other = prepare(config_of("data=files data.path=b.jsonl tokenizer.vocab_size=280")).tokenizer
    given = prepare(config, other)
    assert given.manifest.tokenizer_sha256 == other.sha256
    assert texts_of(first, "val")[0].startswith(texts_of(given, "val")[0])
    assert prepare(config).fingerprint == first.fingerprint
