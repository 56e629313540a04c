import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from satlab.data.batches import TrainingBatches
from satlab.evaluation import load_model
from tests.data.helpers import ids_of, prose, texts_of, write_jsonl
from tests.data.test_token_files import ids_for
from tests.helpers import SMALL, metrics_of, record_of

MIX = [
    "data=mix", "tokenizer=bytes",
    "data.sources.a.name=files", "data.sources.a.path=a.jsonl",
    "data.sources.b.name=tokens", "data.sources.b.path=b.bin",
]  # fmt: skip


def write_sources(a, b):
    write_jsonl("a.jsonl", a)
    ids_for(b).astype("<u2").tofile("b.bin")


def test_weights_are_shares_of_tokens_whatever_the_sizes(prepare):
    write_sources([f"{'a' * 50}{n}" for n in range(100)], [f"{'b' * 90}{n}" for n in range(900)])
    corpus = prepare(*MIX, "data.sources.a.weight=0.7", "data.sources.b.weight=0.3")
    batches = TrainingBatches(corpus.sources, 16, 10, 0, None)
    for step in (0, 1, 10**7):
        rows = batches.at(step).inputs
        assert [(rows == ord(letter)).any(axis=1).sum() for letter in "ab"] == [7, 3]
    even = prepare(*MIX)
    assert even.folder == corpus.folder
    assert even.fingerprint != corpus.fingerprint


def test_no_source_trains_on_the_validation_text_of_another(prepare):
    texts = prose(200)
    write_sources(texts, texts)
    corpus = prepare(*MIX)
    first, second = (set(texts_of(corpus, "val", source)) for source in (0, 1))
    assert first - second and second - first
    for source in (0, 1):
        assert set(texts_of(corpus, "train", source)) == set(texts) - first - second


def test_each_source_has_its_validation_loss(satlab, prepare):
    write_sources(prose(100), [text.upper() for text in prose(300, seed=1)])
    options = [*MIX, "data.sources.a.weight=3"]
    small = [option for option in SMALL if not option.startswith("tokenizer")]
    assert satlab("train", *small, *options).code == 0
    (folder,) = Path().glob("runs/*/*-seed*")
    model, corpus, losses = load_model(folder), prepare(*options), {}
    for source, name in enumerate("ab"):
        ids = torch.tensor(ids_of(corpus, "val", source))
        logits = torch.cat([model(window[None])[0] for window in ids[:-1].split(16)])
        losses[name] = F.cross_entropy(logits, ids[1:]).item()
    logged = metrics_of(folder)[-1]
    assert {name: logged[f"val_loss/{name}"] for name in "ab"} == pytest.approx(losses, rel=1e-5)
    expected = 0.75 * losses["a"] + 0.25 * losses["b"]
    assert record_of(folder)["val_loss"] == pytest.approx(expected, rel=1e-5)

    out = satlab("eval", f"run={folder}").out
    evaluated = json.loads((folder / "eval/loss.json").read_text())["sources"]
    assert {name: own["val_loss"] for name, own in evaluated.items()} == pytest.approx(losses, 1e-5)
    assert f"{evaluated['b']['val_loss']:.4f}" in out
    assert "Skipping" in satlab("train", "--config", folder / "config.yaml").out


def two_sources(prepare, **paths_and_options):
    keys = [f"{name}.{key}" for name, own in paths_and_options.items() for key in own.split()]
    keys += ["a.name=files", "b.name=files"]
    return prepare("data=mix", "tokenizer=bytes", *(f"data.sources.{key}" for key in keys))


def test_no_source_trains_on_a_group_that_another_holds_out(prepare):
    for seed, (name, books) in enumerate({"a": range(8), "b": range(80)}.items()):
        rows = [{"text": f"{book} {prose(1, seed=seed)[0]}", "book": book} for book in books]
        write_jsonl(f"{name}.jsonl", rows)
    corpus = two_sources(prepare, a="path=a.jsonl group_by=book", b="path=b.jsonl group_by=book")
    val, train = (
        [{text.split()[0] for text in texts_of(corpus, split, source)} for source in (0, 1)]
        for split in ("val", "train")
    )
    assert val[0] - val[1]
    assert not (val[0] | val[1]) & (train[0] | train[1])


def test_no_source_trains_on_the_tail_that_another_holds_out(prepare):
    Path("one.txt").write_text("\n\n".join(prose(200)))
    write_jsonl("val.jsonl", prose(3, seed=1))
    corpus = two_sources(prepare, a="path=one.txt", b="path=one.txt val_path=val.jsonl")
    assert texts_of(corpus, "val", 0)[0] not in texts_of(corpus, "train", 1)[0]
