import json
import math
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from satlab.data.batches import to_batch
from satlab.data.prepare import prepare
from satlab.data.sources import stdlib
from satlab.evaluation import load_model
from satlab.evaluation.gates.statistics import gate_statistics
from satlab.model import Transformer
from tests.helpers import (
    SHAPE,
    SMALL,
    checkpoint_of,
    plan_of,
    press_ctrl_c,
    random_tokens,
    record_of,
)


def result_of(folder):
    return json.loads((folder / "eval/loss.json").read_text())


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.slow
def test_loss_is_token_weighted_at_any_batch_size(satlab, train, masked):
    options = ["data.val_tokens=5003", f"mask_documents={masked}", "z_loss=0.1"]
    folder, corpus = train(*options), prepare(plan_of(*SMALL, *options).config)
    model, ids = load_model(folder).double(), torch.tensor(corpus.sources[0].val.read(0, 5003))
    ends = [n + 1 for n in range(5002) if masked and ids[n] == corpus.tokenizer.separator]
    cuts = sorted({*range(0, 5002, 16), *ends, 5002})
    nats, scored = 0.0, []
    for start, stop in pairwise(cuts):
        stop -= stop in ends  # the separator's target is in another document
        if stop > start:
            targets = ids[start + 1 : stop + 1]
            nats += F.cross_entropy(
                model(ids[None, start:stop])[0], targets, reduction="sum"
            ).item()
            scored += targets.tolist()
    text = corpus.tokenizer.encoding.decode_bytes(scored).replace(b"<|endoftext|>", b"")
    assert (len(scored) < 5002) == masked

    for micro in (1, 7, 1000):
        out = satlab("eval", f"run={folder}", f"batch.micro={micro}").out
        result = result_of(folder)
        assert result["val_tokens"] == len(scored)
        assert result["val_loss"] == pytest.approx(nats / len(scored), rel=1e-6)
        assert result["val_loss"] == pytest.approx(record_of(folder)["val_loss"], rel=1e-6)
        assert result["val_perplexity"] == pytest.approx(math.exp(nats / len(scored)), rel=1e-5)
        assert result["val_bits_per_byte"] == pytest.approx(
            nats / math.log(2) / len(text), rel=1e-6
        )
        assert f"{result['val_loss']:.4f}" in out


def test_a_moved_run_evaluates_without_its_cache(satlab, train):
    moved = train("cache_dir=cache").rename("Año, it's (b)=${x}")
    shutil.rmtree("cache")
    assert satlab("eval", f"run={moved}").code == 0
    assert result_of(moved)["val_loss"] == pytest.approx(record_of(moved)["val_loss"], rel=1e-6)


def test_other_text_is_refused_and_not_scored(satlab, train, small_library, monkeypatch):
    folder = train("cache_dir=cache")
    other = shutil.copytree(small_library, Path("other").resolve())
    for path in other.iterdir():
        path.write_bytes(path.read_bytes().upper())
    monkeypatch.setattr(stdlib, "library_root", lambda: other)
    assert satlab("eval", f"run={folder}").code == 0
    shutil.rmtree("cache")
    assert "gives other tokens" in satlab("eval", f"run={folder}").err


def test_a_study_evaluates_what_it_can(satlab, train, after_step):
    train()
    train("optim.lr=1e20", code=1)
    after_step(2, press_ctrl_c)
    train("seed=1", code=130)
    result = satlab("eval", "study=default")
    assert result.code == 1
    assert " 6/6 " in result.out
    assert " 2/6 " in result.out
    assert "diverged" in result.err


@pytest.mark.parametrize("name", ["run.json", "config.yaml", "checkpoints/step-00000006.pt"])
def test_a_damaged_run_folder_names_the_file_and_the_way_out(satlab, train, name):
    folder = train("checkpoint.every_steps=3")
    for number, content in enumerate([None, b"[1]", b"", b'{"format": 1}', b"\xff\x00{"]):
        damaged = shutil.copytree(folder, Path(f"copy{number}", folder.name))
        (damaged / name).unlink()
        if content is not None:
            (damaged / name).write_bytes(content)
        result = satlab("eval", f"run={damaged}")
        assert result.code == 2, content
        assert ("final checkpoint" if name.endswith(".pt") else name) in result.err
        assert "fresh=true" in result.err


def test_a_newer_format_and_another_runs_checkpoint_are_refused(satlab, train):
    folder, other = train(), train("seed=1")
    shutil.copytree(other / "checkpoints", folder / "checkpoints", dirs_exist_ok=True)
    assert "another run's" in satlab("eval", f"run={folder}").err
    (other / "run.json").write_text(json.dumps(record_of(other) | {"format": 99}))
    assert "Upgrade satlab" in satlab("eval", f"run={other}").err
    assert "is a study" in satlab("eval", f"run={folder.parent}").err


def test_the_embedding_and_head_are_one_matrix_after_reloading(train):
    folder = train()
    model, tokens = load_model(folder), random_tokens(1, 4, vocab_size=299)
    assert [n for n, w in checkpoint_of(folder)["model"].items() if len(w) == 300] == ["embedding"]
    model.embedding.data[299] = 0
    assert not model(tokens)[..., 299].any()


def test_gate_statistics_of_fresh_models():
    def statistics(*overrides):
        model = Transformer(plan_of(*SHAPE, *overrides).model)
        return gate_statistics(model, to_batch(random_tokens(40, 17).numpy(), None))

    assert statistics("arch=vanilla") == {}
    assert statistics("arch=san") == {f"gates/mixer_residual/layer0{n}": 0.5 for n in range(3)}
    static = statistics("arch=resformer")
    assert (static["gates/first_value_share/layer02"], static["gates/values/layer02"]) == (1.5, 0.5)
    # W x is about normal with std 0.02 * sqrt(32), and a ReLU shuts half of it.
    selective = statistics("arch=satformer", "size.kv_heads=4")
    assert selective["gates/values_shut/layer01"] == pytest.approx(0.5, abs=0.1)
    assert selective["gates/values/layer01"] == pytest.approx(
        0.113 / math.sqrt(2 * math.pi), rel=0.3
    )


def test_the_loss_and_its_splits_share_one_pass(satlab, train, monkeypatch):
    from satlab.evaluation import splits

    folder, validate, passes = train(), splits.validation_loss, []
    monkeypatch.setattr(splits, "validation_loss", lambda *a: passes.append(1) or validate(*a))
    assert satlab("eval", f"run={folder}", "measure=loss,splits").code == 0
    assert len(passes) == 1
