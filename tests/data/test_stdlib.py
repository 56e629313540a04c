import shutil

import pytest

from satlab.data.sources import stdlib
from satlab.errors import SatlabError
from tests.data.helpers import folders_in_cache, texts_of


@pytest.fixture
def library(small_library, tmp_path):
    return shutil.copytree(small_library, tmp_path / "library")


@pytest.fixture
def prepare(prepare, library, monkeypatch):
    monkeypatch.setattr(stdlib, "library_root", lambda: library)
    return lambda *overrides, size=400, **options: prepare(
        f"tokenizer.vocab_size={size}", *overrides, **options
    )


def test_each_file_lands_whole_in_exactly_one_split(prepare, library):
    texts = {path.read_text(encoding="utf-8") for path in library.iterdir()} - {""}
    for number, text in enumerate(sorted(texts)):
        (library / f"copy{number}.py").write_text(text, encoding="utf-8")
    corpus = prepare()
    train, val = texts_of(corpus, "train"), texts_of(corpus, "val")
    assert train and val
    assert sorted(train + val) == sorted(texts)
    assert corpus.tokenizer.vocab_size == 400


def test_the_vocabulary_is_learnt_from_the_training_split_alone(prepare, library):
    held_out = texts_of(prepare(), "val")[0]
    (path,) = [p for p in library.iterdir() if p.read_text(encoding="utf-8") == held_out]
    path.write_text("§" * (len(held_out.encode()) // 2), encoding="utf-8")
    before = prepare()
    path.write_text("¤" * (len(held_out.encode()) // 2), encoding="utf-8")
    after = prepare()
    assert after.tokenizer.tokens == before.tokenizer.tokens
    assert after.fingerprint != before.fingerprint


def test_data_is_prepared_once_and_the_same_everywhere(prepare, capsys):
    first = prepare()
    assert "Preparing" in capsys.readouterr().out
    assert prepare().folder == first.folder
    assert "Preparing" not in capsys.readouterr().out
    assert prepare(cache="another").manifest == first.manifest
    assert prepare(size=401).fingerprint != first.fingerprint


def test_byte_order_marks_and_crlf_change_no_token(prepare, library):
    clean = prepare()
    for path in library.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert prepare(cache="another").manifest == clean.manifest


def test_token_limits_are_exact(prepare):
    (source,) = prepare("data.val_tokens=500", "data.max_tokens=3000").sources
    assert (len(source.train), len(source.val)) == (3000, 500)


def test_too_little_data_is_refused_and_leaves_nothing(prepare):
    with pytest.raises(SatlabError, match=r"Too little data for data\.val_tokens"):
        prepare("data.val_tokens=1e6")
    with pytest.raises(SatlabError, match=r"Too little data for tokenizer\.vocab_size"):
        prepare(size=50_000)
    assert not folders_in_cache()


@pytest.mark.parametrize("name", ["train-00000.bin", "manifest.json", "tokenizer.json"])
def test_a_truncated_file_is_named(prepare, name):
    path = prepare().folder / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SatlabError, match=f"{name} .* Delete"):
        _ = prepare().tokenizer


def test_the_real_library_is_megabytes_of_text_without_installed_packages():
    documents = stdlib.read_documents(stdlib.library_root())
    assert sum(map(len, documents)) > 5e6
    assert not any("from pip._internal.cli" in text for text in documents)


@pytest.mark.parametrize("name", ["train-00000.bin", "val-00000.bin"])
def test_changed_tokens_are_refused(prepare, name):
    path = prepare().folder / name
    path.write_bytes(bytes(20) + path.read_bytes()[20:])
    with pytest.raises(SatlabError, match="have changed"):
        prepare()
