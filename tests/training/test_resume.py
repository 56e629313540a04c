import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from satlab.runs.claims import claim
from satlab.runtime import hardware
from tests.helpers import (
    SMALL,
    assert_same_run,
    checkpoint_of,
    contents_of,
    crash,
    metrics_of,
    press_ctrl_c,
    record_of,
    slow_but,
    trace_of,
)


@pytest.mark.parametrize(
    ("options", "stop"),
    [
        ("arch=satformer batch.micro=2", press_ctrl_c),
        (
            "arch=san optim=muon trainer.precision=bf16-mixed",
            lambda: signal.raise_signal(signal.SIGTERM),
        ),
    ],
)
def test_20_steps_equal_7_and_13(satlab, train, after_step, options, stop):
    options = [*options.split(), "budget.steps=20"]
    unbroken = train(*options, "study=unbroken")
    after_step(7, stop)
    folder = train(*options, code=130)
    assert (record_of(folder)["status"], record_of(folder)["step"]) == ("interrupted", 7)
    result = satlab("train", *SMALL, *options)
    assert all(
        said in result.out for said in ("Resuming", "step 7", "has not changed", "fresh=true")
    )
    assert_same_run(folder, unbroken)


@pytest.mark.parametrize(
    "damage",
    slow_but(["half written", "one bit"], ["none", "half written", "truncated", "one bit"]),
)
def test_a_crashed_run_resumes_from_its_newest_complete_checkpoint(
    satlab, train, after_step, damage
):
    options = ["budget.steps=12", "checkpoint.every_steps=3"]
    unbroken = train(*options, "study=unbroken")
    after_step(9, crash)
    assert satlab("train", "-m", *SMALL, *options).code == 1
    (folder,) = Path("runs/default").glob("*-seed*")
    assert record_of(folder)["status"] == "failed"
    newest = folder / "checkpoints/step-00000006.pt"
    content = bytearray(newest.read_bytes())
    if damage == "half written":
        newest.with_name("step-00000009.pt.1.partial").write_bytes(content[:999])
    elif damage == "truncated":
        newest.write_bytes(content[:-999])
    elif damage == "one bit":
        content[content.index(checkpoint_of(folder)["model"]["embedding"].numpy().tobytes())] ^= 1
        newest.write_bytes(content)
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "tok')

    out = satlab("train", *SMALL, *options).out
    lost = damage in ("truncated", "one bit")
    assert f"From step {3 if lost else 6}" in out
    assert ("damaged" in out) == lost
    assert_same_run(folder, unbroken)
    assert sorted(p.name for p in folder.glob("checkpoints/*")) == [
        "step-00000009.pt",
        "step-00000012.pt",
    ]


def test_a_run_killed_after_its_last_checkpoint_takes_no_extra_step(satlab, train):
    folder = train()
    unbroken = shutil.copytree(folder, Path("copy"))
    (folder / "run.json").write_text(
        json.dumps(record_of(folder) | {"status": "running", "val_loss": None})
    )
    assert satlab("train", *SMALL).code == 0
    assert_same_run(folder, unbroken)


def test_a_finished_run_is_skipped_under_any_label_and_never_overwritten(satlab, train):
    folder = train()
    stored = record_of(folder)
    stored["code"]["source_sha256"] = "older"
    (folder / "run.json").write_text(json.dumps(stored))
    before = contents_of(folder)

    result = satlab("train", *SMALL, "arm=renamed", "batch.micro=1")
    assert result.code == 0
    assert all(said in result.out for said in ("Skipping", "code has changed", "fresh=true"))
    assert contents_of(folder) == before

    assert satlab("train", *SMALL, "fresh=true").code == 0
    assert contents_of(folder.parent / "superseded" / f"{folder.name}.1") == before
    assert record_of(folder)["wandb_id"] != stored["wandb_id"]


def test_a_stored_config_repeats_its_run(satlab, train):
    folder = train(
        "arch=san_ffn", "optim=muon", "match=flops", "match.tolerance=0.3", "arm=${odd}, 1e3"
    )
    assert satlab("train", "--config", folder / "config.yaml", "study=again").code == 0
    assert_same_run(Path("runs/again") / folder.name, folder)


def test_a_resumed_run_keeps_the_precision_it_chose(satlab, train, after_step, monkeypatch):
    monkeypatch.setattr(hardware, "best_precision", lambda device: "32-true")
    unbroken = train("trainer.precision=auto", "study=unbroken")
    after_step(2, press_ctrl_c)
    folder = train("trainer.precision=auto", code=130)
    monkeypatch.setattr(hardware, "best_precision", lambda device: "bf16-mixed")
    satlab("train", *SMALL, "trainer.precision=auto")
    assert_same_run(folder, unbroken)


@pytest.mark.slow
def test_two_processes_never_train_one_run(satlab, train):
    folder = train()
    with claim(folder.parent, 0, record_of(folder)["arm_hash"]):
        result = satlab("train", *SMALL, "fresh=true")
    assert result.code == 2
    assert "Another process" in result.err
    assert folder.exists()


@pytest.mark.slow
def test_checkpoints_load_strictly_with_compile_on_or_off(satlab, train, after_step):
    eager = train("arch=satformer", "trainer.compile=false", "study=eager")
    for first, second in ((True, True), (True, False), (False, True), (False, False)):
        options = ["arch=satformer", f"study={first}{second}"]
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        after_step(3, press_ctrl_c)
        folder = train(*options, f"trainer.compile={first}", code=130)
        assert satlab("train", *SMALL, *options, f"trainer.compile={second}").code == 0
        assert bool(torch._dynamo.utils.counters["stats"]["unique_graphs"]) == (first or second)
        assert checkpoint_of(folder)["model"].keys() == checkpoint_of(eager)["model"].keys()
        assert metrics_of(folder)[-1].keys() == metrics_of(eager)[-1].keys()
        assert trace_of(folder) == [pytest.approx(record, rel=1e-4) for record in trace_of(eager)]


def test_a_signal_in_the_last_step_finishes_the_run_and_stops_the_sweep(train, after_step):
    after_step(6, press_ctrl_c)
    assert record_of(train("-m", "seed=0,1", code=130))["status"] == "finished"


def test_lost_checkpoints_are_reported_and_the_metrics_kept(satlab, train, after_step):
    after_step(3, press_ctrl_c)
    folder = train(code=130)
    shutil.rmtree(folder / "checkpoints")
    before = contents_of(folder)
    assert "checkpoint of step 3 is missing" in satlab("train", *SMALL).err
    assert contents_of(folder) == before
