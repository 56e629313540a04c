import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from satlab.runs.sweeps import Role, Sweep, save_sweep
from tests.data.helpers import prose, write_jsonl
from tests.helpers import SHAPE, SMALL, metrics_of, record_of

AHEAD, BEHIND, CLOSE = (
    f"{word} (at these learning rates)" for word in ("ahead", "behind", "close")
)


def row(out, label):
    return next(line for line in out.splitlines() if line.startswith(f"{label} "))


def cells(out, label):
    return re.split(r" {2,}", row(out, label))


def confounds(out, label):
    """Their keys."""
    section = out.partition("\nConfounds\n")[2].partition("\n\n")[0]
    line = next(
        (text for text in section.splitlines() if text.startswith(f"  {label} against")), ": "
    )
    return [part.split()[0] for part in line.partition(": ")[2].split("; ") if part]


def test_verdicts_and_runs_left_out(compare, store):
    store("vanilla", [3.0, 3.2, 3.4])
    store("good", [2.9, 3.09, 3.31])
    out = compare("study=s").out
    # -0.1 +- 4.849 * 0.01 / sqrt(3)
    assert cells(out, "good")[-3:] == ["-0.1000", "[-0.1280, -0.0720]", AHEAD]
    store("noisy", [2.9, 3.4, 3.4])
    store("close", [3.001, 3.199, 3.4])
    store("shaky", [2.0, "diverged", "running"])
    store("broken", ["failed"])
    out = compare("study=s", "margin=0.01").out
    # Five comparisons widen it to 99.2%: 11.113 * 0.01 / sqrt(3)
    assert cells(out, "good")[-2:] == ["[-0.1642, -0.0358]", AHEAD]
    assert row(out, "noisy").split()[-3::2] == ["about", "unresolved"]
    assert row(out, "close").endswith(CLOSE)
    assert row(out, "shaky").endswith("unstable (1 of 3 diverged against 0)")
    assert " 1/3 " in row(out, "shaky")
    assert row(out, "broken").endswith("unstable (1 of 1 failed against 0 of 3)")
    assert "leave out seed 1 (diverged), seed 2 (running)" in out


def test_a_label_of_wide_characters_keeps_the_columns_aligned(compare, store):
    store("vanilla", [3.0, 3.2])
    store("注意力", [2.9, 3.1])
    out = compare("study=s").out
    # Each of the three characters fills two columns.
    assert row(out, "注意力").index("2/2") + 3 == row(out, "vanilla").index("2/2")


def test_arms_are_grouped_by_hash_and_not_by_label(compare, store):
    store("vanilla", [3.0, 3.1], arm_hash="aa")
    store("vanilla", [4.0, 4.2], arm_hash="bb")
    assert "vanilla-aa; vanilla-bb" in compare("study=s").err
    assert "+1.0500" in row(compare("study=s", "baseline=aa").out, "vanilla-bb")
    assert "not an arm of this study" in compare("study=s", "baseline=sam").err


def test_a_damaged_or_copied_run_stops_the_comparison(compare, store):
    store("vanilla", [3.0, 3.1], arm_hash="aa")
    shutil.copytree("runs/s/x-seed0-aa", "runs/s/a copy")
    Path("runs/s/x-seed1-aa/run.json").unlink()
    result = compare("study=s")
    assert result.code == 2
    assert "are the same run" in result.err
    assert "run.json is missing" in result.err


@pytest.mark.slow
def test_in_a_grid_each_arm_meets_the_baseline_of_its_cell_and_scaling_is_fitted(compare, store):
    roles = []
    for size, flops in enumerate((10**6, 10**7, 10**8, 10**9)):
        for name, worth in (("vanilla", 1), ("good", 3)):
            arm_hash = f"{size}{worth}"
            losses = [2 + seed / 50 + (worth * flops / 1e6) ** -0.2 for seed in range(2)]
            store(f"{name},size={size}", losses, arm_hash, flops_per_token_causal=flops)
            roles.append(
                Role(name=name, cell={"size": str(size)}, arm_hash=arm_hash, seeds=[0, 1, 2])
            )
    absent = Role(name="late", cell={"size": "0"}, arm_hash="ff", seeds=[0])
    save_sweep(Path("runs/s"), Sweep(command="", roles=[*roles, absent]))
    out = compare("study=s").out
    assert f"{300**-0.2 - 100**-0.2:+.4f}" in row(
        out.partition("from vanilla,size=2")[2], "good,size=2"
    )
    assert " 2/3 " in row(out, "good,size=0")
    assert "seed 2 (not started)" in out
    assert "late,size=0 has no verdict, since it has no run yet" in out
    assert row(out.partition("Fits of")[2], "good").split()[1:7:5] == ["4", "2.010"]
    ratios = out.partition("The compute that")[2]
    assert row(ratios, "good,size=1").split()[3:] == ["3.00"] * 3
    assert row(ratios, "good,size=3").endswith("extrapolated")
    both = Sweep(command="", roles=roles, pairs=[("vanilla", "good")])
    save_sweep(Path("runs/s"), both)
    ratios = compare("study=s").out.partition("The compute that")[2]
    assert [row(ratios, f"{n},size=1").split()[3] for n in ("good", "vanilla")] == ["3.00", "0.33"]
    config = next(Path("runs/s").glob("*seed0-03")) / "config.yaml"
    config.write_text(config.read_text().replace("clip: 1.0", "clip: 2.0"))
    assert "good has no scaling fit: it has 3 sizes" in compare("study=s").out
    assert "from good,size=3" in compare("study=s", "baseline=good").out
    for folder in Path("runs/s").glob("*-3?"):
        shutil.rmtree(folder)
    assert "it has 3 sizes or budgets, and a fit needs 4" in compare("study=s").out


def test_each_sweep_of_a_study_keeps_its_baseline_and_margin(compare, store):
    losses = {"a": [3.0, 3.2, 3.4], "b": [3.001, 3.199, 3.4], "c": [3.0, 3.201, 3.399]}
    roles = {}
    for name, own in losses.items():
        arm_hash = record_of(store(name, own)[0])["arm_hash"]
        roles[name] = Role(name=name, cell={}, arm_hash=arm_hash, seeds=[0, 1, 2])
    for baseline, margin in (("a", 1e-5), ("c", 0.5)):
        own = [roles["b"], roles[baseline]]
        save_sweep(Path("runs/s"), Sweep(command="", baseline=baseline, margin=margin, roles=own))
    out = compare("study=s").out
    assert row(out.partition("from a,")[2], "b").endswith("unresolved")
    assert row(out.partition("from c,")[2], "b").endswith(CLOSE)
    assert "Did you mean size.layers?" in compare("study=s", "tests=sise.layers").err


def test_any_saved_metric_compares_in_its_own_direction(compare, store):
    for label, scores in (("vanilla", [0.5, 0.6, 0.7]), ("good", [0.6, 0.71, 0.79])):
        for folder, score in zip(store(label, [3.0] * 3), scores, strict=True):
            metrics = {"piqa/acc": score, "gates/mean": score}
            saved = {"format": 1, "step": 6, "versions": {"piqa": 1}, "metrics": metrics}
            (folder / "eval").mkdir()
            (folder / "eval/task-piqa.json").write_text(json.dumps(saved))
    assert row(compare("study=s", "metric=piqa/acc").out, "good").endswith(f"+0.1280]  {AHEAD}")
    assert row(compare("study=s", "metric=gates/mean").out, "good").endswith(
        "higher (at these learning rates)"
    )
    assert "Did you mean piqa/acc?" in compare("study=s", "metric=piqa/ac").err
    assert "Leave at.tokens out" in compare("study=s", "metric=piqa/acc", "at.tokens=5").err
    (folder / "eval/task-piqa.json").write_text(json.dumps(saved | {"versions": {"piqa": 2}}))
    assert confounds(compare("study=s", "metric=piqa/acc").out, "good") == ["eval"]
    (folder / "eval/task-piqa.json").write_text(json.dumps(saved | {"step": 3}))
    assert "seed 2 (no piqa/acc)" in compare("study=s", "metric=piqa/acc").out


def test_runs_compare_at_equal_tokens_or_flops_but_not_beyond_their_records(compare, train):
    cheap, dear = train("val_every=2"), train("arm=dear", "size.d_ff=200", "val_every=2")

    def loss_at(folder, axis, amount):
        points = [
            (line[axis], line["val_loss"]) for line in metrics_of(folder) if "val_loss" in line
        ]
        return np.interp(amount, *np.transpose(points))

    for axis, given, amount in (
        ("tokens", 300, 300),
        ("flops", "common", metrics_of(cheap)[-1]["flops"]),
    ):
        expected = loss_at(dear, axis, amount) - loss_at(cheap, axis, amount)
        assert f" {expected:+.4f} " in row(compare(f"at.{axis}={given}").out, "dear")
    for beyond in (100, 769):
        assert "No run has records of val_loss on both sides" in compare(f"at.tokens={beyond}").err


def test_a_study_set_up_like_satformers_released_configs_is_flagged(satlab, compare):
    Path("released.yaml").write_text(
        "arms:\n"
        "  vanilla: [size.kv_heads=1, batch.tokens=256, optim.lr=5e-4]\n"
        "  satformer: [arch=satformer, size.kv_heads=2, size.heads=2, size.d_ff=40,\n"
        "    batch.tokens=128, optim.lr=8e-4]\n"
        "  fair: [arch=satformer, size.kv_heads=1, batch.tokens=256, optim.lr=5e-4]\n"
        f"common: {json.dumps([*SHAPE, 'budget.tokens=512', 'logger=none'])}\n"
    )
    assert satlab("train", "sweep=released.yaml").code == 0
    out = compare("study=released").out
    flagged = {"size.heads", "size.kv_heads", "size.d_ff", "batch.tokens", "optim.lr"}
    assert set(confounds(out, "satformer")) == flagged
    assert "optim.lr (0.0008 against 0.0005, not tuned)" in out
    assert "confounded" in row(out, "satformer")
    assert (confounds(out, "fair"), "confounded" in row(out, "fair")) == ([], False)
    assert "Model of fair: values (1 x none + 2 x selective against none)" in out
    assert confounds(compare("study=released", "tests=size,optim.lr").out, "satformer") == [
        "batch.tokens"
    ]


@pytest.mark.slow
def test_an_option_of_a_part_that_one_arm_lacks_is_not_set_against_its_default(compare, train):
    train()
    train("arm=small", "arch.mixers=mamba2", "arch.mamba2.state=4", "audit=false")
    train("arm=large", "arch.mixers=mamba2", "arch.mamba2.state=8", "audit=false")
    train("arm=smooth", "arch=satformer", "arch.gate.activation=sigmoid")
    out = compare().out
    assert "mamba2.state (4 against off)" in out
    assert "gate.activation (sigmoid against off)" in out
    assert "mamba2.state (8 against 4)" in compare("baseline=small").out


def test_what_a_sweep_varies_is_no_confound(satlab, compare):
    satlab("train", "-m", *SMALL, "optim.weight_decay=0.1,0.2", "audit=false")
    out = compare("baseline=vanilla,optim.weight_decay=0.1").out
    assert "optim.weight_decay (0.2 against 0.1)" in out
    assert "Confounds\n  None found." in out


@pytest.mark.slow
def test_budgets_schedules_missed_matches_and_code_are_confounds(compare, train):
    train()
    train("arm=short", "budget.steps=4", "schedule.warmup=0.5")
    train("arm=pinned", "match=params", "match.pin.layers=2", "match.vary=[]")
    train("arm=shallow_ffn", "arch=san")
    edited = train("arm=edited", "arch=resformer")
    record = record_of(edited)
    record["code"]["source_sha256"] = "0" * 64
    (edited / "run.json").write_text(json.dumps(record))
    out = compare().out
    assert confounds(out, "short") == ["schedule.warmup", "budget.tokens"]
    assert (confounds(out, "pinned"), confounds(out, "edited")) == (["match"], ["code"])
    assert (confounds(out, "shallow_ffn"), row(out, "shallow_ffn").endswith("(unmatched)")) == (
        [],
        True,
    )


@pytest.mark.slow
def test_other_tokenizers_compare_in_bits_per_byte_and_other_text_not_at_all(compare, train):
    for name, seed in (("train", 0), ("val", 1), ("other", 2)):
        write_jsonl(
            f"{name}.jsonl", [f"{text} {n**5:x}" for n, text in enumerate(prose(60, 9, seed))]
        )
    data = ["data=files", "data.path=train.jsonl", "data.val_path=val.jsonl"]
    ours, theirs = train(*data, "arm=tokens", "tokenizer.vocab_size=310"), train(*data)
    train(*data, "arm=text", "data.val_path=other.jsonl")
    train(*data, "arm=masked", "mask_documents=true")
    out = compare().out
    gap = record_of(ours)["val_bits_per_byte"] - record_of(theirs)["val_bits_per_byte"]
    assert f" {gap:+.4f} " in row(out, "tokens")
    assert "the differences are in bits per byte" in out
    assert (confounds(out, "tokens"), confounds(out, "text")) == (
        ["tokenizer.vocab_size", "budget.bytes"],
        ["data.val_path"],
    )
    assert "(other.jsonl against val.jsonl)" in out
    assert row(out, "text").endswith("not comparable")
    assert row(out, "masked").endswith("not comparable")
    assert row(compare("metric=train_loss").out, "tokens").endswith("not comparable")
