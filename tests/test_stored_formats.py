"""What a release stored must open in every later one. Never rewrite the files in tests/stored."""

import shutil
from pathlib import Path

import pytest

from satlab.data.sources import stdlib
from tests.helpers import ROOT, record_of, trace_of

FORMATS = sorted(path.name for path in (ROOT / "tests/stored").iterdir())
COMMAND = (
    "arch=satformer size.d_model=16 size.heads=2 size.layers=2 size.d_ff=16 match=depth "
    "tokenizer.vocab_size=270 seq_len=8 batch.tokens=32 budget.steps=6 mask_documents=true "
    "optim=muon trainer.precision=32-true logger=none cache_dir=cache"
)


def write_library(root):
    """The text that the stored data was prepared from."""
    root.mkdir()
    for n in range(12):
        lines = (f"def times_{n}_{k}(value):\n    return value * {n * k}\n" for k in range(4))
        (root / f"module{n}.py").write_text("".join(lines))
    return root.resolve()


@pytest.fixture(params=FORMATS)
def finished(request, satlab, monkeypatch):
    """A finished run. The studies `interrupted` and `sharded` hold it too, stopped half way."""
    for part in ("cache", "runs"):
        shutil.copytree(ROOT / "tests/stored" / request.param / part, part)
    library = write_library(Path("library"))
    monkeypatch.setattr(stdlib, "library_root", lambda: library)
    return next(Path("runs/finished").glob("*-seed*"))


def test_a_stored_run_evaluates_compares_and_is_skipped(satlab, finished):
    loss = f"{record_of(finished)['val_loss']:.4f}"
    assert loss in satlab("eval", f"run={finished}").out
    assert loss in satlab("compare", "study=finished").out
    out = satlab("train", *COMMAND.split(), "study=finished").out
    assert "Skipping" in out
    assert "Preparing" not in out


@pytest.mark.parametrize("study", ["interrupted", "sharded", "anew"])
def test_a_stored_run_resumes_or_repeats_to_the_same_losses(satlab, finished, study):
    out = satlab(
        "train", "--config", finished / "config.yaml", f"study={study}", "trainer.kernels=torch"
    ).out
    assert ("From step 3" in out) == (study != "anew")
    kernels = record_of(Path("runs", study, finished.name))["kernels"]
    assert kernels == {"full": ["torch"]}
    expected = [pytest.approx(record, rel=1e-4) for record in trace_of(finished)]
    assert trace_of(Path("runs", study, finished.name)) == expected


@pytest.mark.parametrize("finished", FORMATS[1:], indirect=True)
def test_a_stored_tuned_study_keeps_its_values_and_trains_nothing_new(satlab, finished):
    before = set(Path("runs/tuned").rglob("run.json"))
    plan = "arch=vanilla,satformer optim=adamw seeds.min=2 seeds.max=2 study=tuned"
    out = satlab("train", *COMMAND.split(), *plan.split()).out
    assert "vanilla: optim.lr=0.099, after 7 trials." in out
    assert "satformer against vanilla, after 2 seeds: unresolved." in out
    assert set(Path("runs/tuned").rglob("run.json")) == before
