import os
import signal
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from satlab.distill.models.loading import final_weights, load_translator
from satlab.distill.models.splicing import translation_targets
from satlab.distill.pairs.batches import Sentences
from satlab.distill.pairs.bitext import load_bitext, prepare_pairs
from satlab.distill.spec.config import DistillConfig
from satlab.runs.folder import RunFolder
from tests.distill.helpers import TOY, plan_of, run_named, table, write_toy_pairs
from tests.helpers import metrics_of, record_of


@pytest.fixture
def distill(satlab):
    write_toy_pairs()

    def call(*overrides, code=0):
        result = satlab("distill", *TOY, *overrides)
        assert result.code == code, result
        return result.out + result.err

    return call


def weights(label, study="distill"):
    return final_weights(RunFolder(run_named(label, study)))


def test_arms_share_one_teacher_and_their_fits_and_are_reported(satlab, distill):
    first = distill("-m", "student.sites=all", "control=none,finetune,scratch")
    assert "Runs: 7 finished" in first
    again = distill("student.sites=all", "student.cross=paper", "arm=<b>&$x$")
    assert (again.count("Skipping"), again.count("Scoring")) == (3, 2)
    rows = {row["arm"]: row for row in table("bleu-1")}
    assert {arm for arm, row in rows.items() if row["audit"] != "clean"} == {
        "<b>&$x$",
        "cross-paper-m",
    }
    for label in ("all-alr-causal-m", "all-alr-causal-m-scratch", "all-alr-causal-m-finetune"):
        model = load_translator(RunFolder(run_named(label)))
        assert not any(name.endswith(".q.weight") for name in model.state_dict())
        assert rows[label]["all parameters"] == sum(p.numel() for p in model.parameters())
    spliced = load_translator(RunFolder(run_named("all-alr-causal-m"))).state_dict()
    assert torch.equal(
        spliced["decoder.1.cross.heads.net.first.weight"],
        weights("cross-causal-m")["1.net.first.weight"],
    )
    # From scratch, it sees the teacher's one epoch and the fit's 48 sentences.
    assert record_of(run_named("*scratch"))["steps"] > record_of(run_named("teacher"))["steps"]
    tuned, scratch = (weights(f"*{c}")["source_embedding"] for c in ("finetune", "scratch"))
    assert 0 < (tuned - spliced["source_embedding"]).abs().max() < 0.01
    assert not torch.equal(scratch, spliced["source_embedding"])
    page = Path("runs/distill/report.html").read_text()
    assert "&lt;b&gt;&amp;$x$" in page and "<b>&" not in page

    assert satlab("compare", "study=distill").out in again
    assert "9 finished" in satlab("status", "study=distill").out
    assert satlab("audit", f"run={run_named('all-alr-causal-m')}").code == 0
    leak = satlab("audit", f"run={run_named('cross-paper-m')}")
    assert leak.code == 1 and leak.out.startswith("LEAK. Layer 0")
    for command in (
        ["eval"],
        ["generate", "prompt=a"],
        ["export", "out=o"],
        ["train"],
        ["distill"],
    ):
        refused = satlab(*command, f"run={run_named('teacher')}")
        assert refused.code == 2 and "`satlab train`" in refused.err, refused


@pytest.mark.slow
def test_every_stage_resumes_bit_for_bit(distill, after_step):
    options = ["student.sites=decoder", "control=finetune", "teacher.dropout=0.2"]
    distill(*options, "study=whole")
    for stage in ("teacher", "decoder-m", "decoder-m-finetune"):
        after_step(2, lambda: os.kill(os.getpid(), signal.SIGTERM))
        distill(*options, code=130)
        assert record_of(run_named(stage))["status"] == "interrupted"
    distill(*options)
    for stage in ("teacher", "decoder-m", "decoder-m-finetune"):
        assert_close(weights(stage), weights(stage, "whole"), rtol=0, atol=0)
        ours, theirs = (
            [(m["tokens"], m["train_loss"]) for m in metrics_of(run_named(stage, s))]
            for s in ("distill", "whole")
        )
        assert ours == theirs


@pytest.mark.slow
def test_a_student_is_fitted_alike_alone_in_passes_and_from_its_stored_config(satlab, distill):
    distill("arm=both")
    distill("arm=one", "student.layers=1", "batch.micro=5")
    assert_close(weights("one"), {k: v for k, v in weights("both").items() if k.startswith("1.")})
    assert satlab("distill", "--config", run_named("both") / "config.yaml", "study=again").code == 0
    assert run_named("both", "again").name == run_named("both").name


@pytest.mark.slow
def test_the_mean_control_is_the_mean_and_the_logged_fit_is_the_true_share(distill):
    distill("student.sites=none")
    config = RunFolder(run_named("teacher")).read_stored(DistillConfig)
    bitext = load_bitext(prepare_pairs(config.pairs, None))
    distill("control=mean", f"batch.sequences={len(bitext.train.pairs)}", "batch.micro=50")
    teacher, (shape,) = load_translator(RunFolder(run_named("teacher"))), plan_of(*TOY).students

    def targets(split):
        (batch,) = Sentences(bitext, split.pairs).in_order(10**6)
        wanted = translation_targets(teacher, shape, *map(torch.tensor, batch))["1"]
        return wanted.target[wanted.real]

    mean, val = weights("encoder-mean")["1.mean"], targets(bitext.val)
    assert_close(mean, targets(bitext.train).mean(0))
    share = (val - mean).square().mean() / val.var(0, correction=0).mean()
    assert table("fits-1")[0]["layer 1"] == pytest.approx(float(share), rel=1e-4)


@pytest.mark.slow
def test_students_of_a_teacher_that_was_trained_anew_are_not_set_beside_it(satlab, distill):
    distill("arm=old")
    assert "Skipping" in distill("arm=old", "fresh=true").split("old, seed 0")[0]
    path = next(run_named("teacher").glob("checkpoints/*.pt"))
    content = torch.load(path)
    content["model"]["source_embedding"] += 0.1  # as another machine's rounding would leave it
    torch.save(content, path)
    next(run_named("teacher").glob("eval/*.json")).unlink()
    assert "their teacher is gone or trained anew: old" in distill("arm=new")
    assert [row["arm"] for row in table("bleu-1")] == ["teacher", "new"]
    assert "trained anew" in satlab("audit", f"run={run_named('old')}").err


@pytest.mark.slow
def test_a_sweep_tunes_each_fit_and_a_splice_takes_the_tuned_ones(satlab, distill):
    Path("own.yaml").write_text(
        "command: distill\narms: {both: ['student.sites=[encoder,decoder]']}\n"
        "tune: {optim.lr: [0.001, 0.03, 1], budget_share: 0.5}\nclaims: {both: 41%}\n"
    )
    assert "is a sweep for `satlab distill`" in satlab("train", "sweep=own.yaml").err
    distill("sweep=own.yaml")
    trials = [record_of(path) for path in Path("runs/own/own-tuning").glob("*-seed100-*")]
    for row in table("fits-1", "own"):
        own = [t for t in trials if t["arm"].startswith(row["arm"]) and t["val_loss"]]
        assert (
            len(own) >= 2
            and row["rate"] == min(own, key=lambda t: t["val_loss"])["definition"]["optim"]["lr"]
        )
    assert table("bleu-1", "own")[1]["claimed"] == "41%"
    stored = run_named("both", "own") / "config.yaml"
    assert satlab("distill", "--config", stored).out.count("Skipping") == 4


def test_a_stage_that_diverges_holds_back_only_what_needs_it(distill):
    out = distill("teacher.lr=1e30", "study=none", code=1)
    assert "lower teacher.lr" in out and "no run: its teacher is not finished" in out
    out = distill("student.sites=[encoder,cross]", "student.rates.cross=1e30", code=1)
    assert "cross-causal-m, seed 0: diverged" in out and "a fit that it needs is not" in out
    assert [row["arm"] for row in table("bleu-1")] == ["teacher", "encoder-alr-m"]


@pytest.mark.slow
def test_a_teacher_of_a_sweep_is_the_one_that_is_trained_alone(distill):
    distill("-m", "student.sites=none", "teacher.batch_tokens=150,60", "teacher.seed=0,1")
    distill("student.sites=none", "teacher.batch_tokens=60", "teacher.seed=1", "study=alone")
    assert len(list(Path("runs/distill").glob("*-seed*"))) == 4
    assert_close(weights("*=60,teacher.seed=1"), weights("teacher", "alone"), rtol=0, atol=0)


@pytest.mark.slow
def test_each_site_has_its_layers_and_seeds_of_a_splice_keep_its_label(distill):
    sites = ["student.sites=[encoder,cross]", "student.layers={encoder:[1]}", "arm=both"]
    distill("-m", *sites, "seed=0,1")
    assert [(row["arm"], row["seed"]) for row in table("bleu-1")[1:3]] == [("both", 0), ("both", 1)]
    names = load_translator(RunFolder(min(Path("runs/distill").glob("both-*")))).state_dict()
    assert {name.partition(".heads")[0] for name in names if ".first." in name} == {
        "encoder.1.own", "decoder.0.cross", "decoder.1.cross",
    }  # fmt: skip
    assert "step 1/" not in distill("-m", *sites, "seed=0,1", "beam=2")
    assert len(table("bleu-1")) == len(table("bleu-2")) == 7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "pairs.max_length=150 teacher.d_model=4096 student.size=l",
            "have 754,980,249,600 parameters",
        ),
        ("student.layers=[0,2]", "the layers are 0 to 1"),
        ("student.sites=decoder student.method=elr", "is for the encoder"),
        ("student.site=cross", "Did you mean student.sites"),
        ("student.sites=encodr", "'encoder', 'decoder' or 'cross'"),
        ("student.context=4", "set pairs.max_length"),
        ("teacher.heads=3", "divisible by teacher.heads=3"),
        ("pairs.val_source=a.txt", "needs pairs.val_target"),
        ("pairs.target=nowhere.txt", "nowhere.txt"),
        ("pairs.encoding=hex", "Set pairs.encoding"),
        ("-m beam=1,4", "one beam"),
        ("+budget.tokens=5", "Give only one"),
        ("+trainer.devices=2", "trainer.devices=2 is not valid"),
        ("data=files", "Its groups are pairs"),
        ("student.layers={cross:[0]}", "names cross, which student.sites lacks"),
        ("pairs.direction=de-en", "It goes with pairs=iwslt2017"),
        ("study=a/b", "plain folder name"),
        ("sweep=demo", "is a sweep for `satlab train`"),
    ],
)
def test_bad_input_is_refused_before_anything_is_trained(distill, overrides, message):
    assert message in distill(*overrides.split(), code=2)
    assert not Path("runs").exists()


def test_a_key_that_no_arm_uses_is_named(distill):
    note = "finetune.lr has no effect without control=finetune"
    assert note in distill("finetune.lr=0.1", "--dry-run")
    assert note not in distill("-m", "finetune.lr=0.1", "control=none,finetune", "--dry-run")


def test_a_study_of_language_models_keeps_its_report(distill, train):
    train("study=distill")
    assert "Give another study" in distill(code=2)


def test_the_sweep_of_long_fits_has_three_lengths_of_two_methods(satlab):
    files = ["pairs.source=a.txt", "pairs.target=b.txt"]
    listing = satlab("distill", "sweep=distill_long_fits", *files, "--dry-run").out
    assert [listing.count(f"encoder_{method}") for method in ("alrr", "elr")] == [3, 3]


@pytest.mark.parametrize(("sweep", "arms"), [("distill_paper", 172), ("distill_multi30k", 24)])
@pytest.mark.slow
def test_shipped_sweeps_resolve_and_run_when_shrunk(satlab, distill, sweep, arms):
    files = ["pairs.source=a.txt", "pairs.target=b.txt"] * (sweep != "distill_paper")
    listing = satlab("distill", f"sweep={sweep}", *files, "--dry-run")
    assert len(listing.out.splitlines()) == 2 + arms, listing
    distill(f"sweep={sweep}", "student.size=m", "optim.lr=0.01")
    assert len(table("bleu-1", sweep)) >= 15


@pytest.mark.slow
def test_the_parallel_launcher_gives_the_same_runs_and_wandb_gets_them(distill):
    distill("student.sites=[encoder,cross]", "hydra/launcher=parallel", "logger=wandb")
    assert len(list(Path("runs/distill").glob("*/wandb/offline-run-*"))) == 3
    distill("student.sites=[encoder,cross]", "study=serial")
    assert_close(weights("cross-causal-m"), weights("cross-causal-m", "serial"))


@pytest.mark.nightly
def test_the_default_task_is_learnt_and_its_student_beats_the_mean(satlab):
    result = satlab("distill", "-m", "control=none,mean", "logger=none")
    assert "not a language" in result.out
    teacher, student, mean = table("bleu-1")
    assert teacher["BLEU"] > 95 and student["share, low"] > 0.9 and student["low"] > mean["high"]
