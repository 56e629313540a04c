"""Budgets in seconds, and speed-ups. A made-up clock stands in for the machine's."""

import json
import math
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest

from satlab.runs.record import Pace
from satlab.runs.timings import Timing, work_key, write_timings
from satlab.runtime import timing
from tests.helpers import SMALL, metrics_of, record_of

UNTIMED = [line for line in SMALL if not line.startswith("budget")]
SECONDS = {"vanilla": 0.125, "satformer": 0.25, "resformer": 0.5}


@pytest.fixture
def clock(monkeypatch):
    """Its keys say what the next turns find. `turns` lists the arms in the order of their turns."""
    state = {"turns": [], "slowdown": 1, "faults": [], "device": "abacus"}

    def pace(meter, _):
        config = meter._run.plan.config
        if meter._run.record.command == "timing":
            state["turns"].append(config.arch.name)
        seconds = SECONDS[config.arch.name] * state["slowdown"]
        return Pace(step_seconds=seconds, device=state["device"], faults=state["faults"])

    monkeypatch.setattr("satlab.training.speed.SpeedMeter.pace", pace)
    monkeypatch.setattr("satlab.launch.timing.LEAST_SECONDS", 0)
    monkeypatch.setattr("satlab.launch.timing.LEAST_STEPS", -2)
    monkeypatch.setattr("satlab.sweep.equal_time.ROUNDS", 2)
    return state


def steps_by_arm(study="runs/s"):
    records = [record_of(path.parent) for path in Path(study).glob("*/run.json")]
    return {record["arm"]: record["steps"] for record in records}


@pytest.mark.slow
def test_each_arm_gets_the_steps_that_fit_and_is_timed_only_once(satlab, compare, clock):
    command = ["train", "-m", *UNTIMED, "budget.seconds=1.1", "study=s", "audit=false"]
    assert satlab(*command, "arch=vanilla,satformer").code == 0
    assert clock["turns"] == ["vanilla", "satformer", "satformer", "vanilla"]
    assert steps_by_arm() == {"vanilla": 8, "satformer": 4}

    clock.update(turns=[], slowdown=3)
    assert "Skipping" in satlab(*command, "arch=vanilla,satformer").out
    assert clock["turns"] == []
    # A later arm is timed beside an earlier one, and so the slower machine does not matter.
    assert satlab(*command, "arch=vanilla,satformer,resformer").code == 0
    assert set(clock["turns"]) == {"vanilla", "resformer"}
    assert steps_by_arm()["resformer"] == 2
    assert "None found" in compare("study=s").out
    assert not Path("runs/s/.timing").exists()


@pytest.mark.slow
def test_the_timing_does_not_follow_the_number_of_runs(satlab, monkeypatch):
    """With other threads, an arm that is added later would count as timed on another device."""
    threads = []

    def note_threads(planned, launcher):
        threads.append(launcher._machine_for(planned.jobs[:1]).threads())

    monkeypatch.setattr("satlab.sweep.train.time_arms", note_threads)
    monkeypatch.setattr("satlab.launch.machine.usable_cores", lambda: 12)
    command = ["train", "-m", *UNTIMED, "budget.seconds=1", "hydra/launcher=parallel"]
    for arms in ("vanilla,satformer", "vanilla,satformer,resformer"):
        assert satlab(*command, f"arch={arms}").code == 0
    assert threads == [1, 1]


@pytest.mark.slow
def test_arms_that_were_timed_apart_or_elsewhere_get_no_clean_verdict(satlab, compare, clock):
    command = ["train", "-m", *UNTIMED, "budget.seconds=1", "study=s"]
    for arch in ("vanilla", "satformer"):
        satlab(*command, f"arch={arch}")
    assert "budget.seconds (1 s in timing 2 against 1 s in timing 1)" in compare("study=s").out
    clock["device"] = "slide rule"
    assert "were timed on abacus" in satlab(*command, "arch=vanilla,resformer").err


@pytest.mark.slow
def test_an_arm_gets_its_baselines_time_whatever_that_budget_is(satlab, compare, clock):
    arms = "{vanilla: [], same_time: [arch=satformer, budget.seconds=baseline]}"
    Path("s.yaml").write_text(f"arms: {arms}\ngrid: {{seed: [0, 1]}}")
    command = ["train", "sweep=s.yaml", *UNTIMED, "budget.steps=7"]
    assert "stand-in" in satlab(*command, "--dry-run").out
    assert satlab(*command).code == 0
    assert steps_by_arm() == {"vanilla": 7, "same_time": 3}
    assert "stand-in" not in satlab(*command, "--dry-run").out
    (verdict,) = json.loads(compare("study=s", "format=json").out)["verdicts"]
    assert "equal time to within 0.0%" in verdict["caveats"]
    assert "confounded" not in verdict["caveats"]
    assert satlab("repeat", "study=s").code == 0
    assert steps_by_arm("runs/s-repeat") == steps_by_arm()


def test_a_gap_that_the_error_of_the_timing_explains_gets_no_verdict(store, compare):
    """The loss falls by 1 in the last doubling of the steps, so 5% of them are worth 0.07."""
    for name, steps, losses in (("vanilla", 8, [3, 3, 3]), ("new", 4, [2.97, 2.971, 2.969])):
        for folder in store(name, losses, steps=steps, step=steps):
            last = metrics_of(folder)[-1] | {"step": steps, "train_loss": 3}
            middle = last | {"step": steps // 2, "train_loss": 4}
            (folder / "metrics.jsonl").write_text(f"{json.dumps(middle)}\n{json.dumps(last)}\n")
            record = record_of(folder)
            record["definition"]["z_loss"] = steps  # Each arm's step is then other work.
            (folder / "run.json").write_text(json.dumps(record))

    def verdict(error):
        timings = {
            work_key(record["definition"] | {"z_loss": steps}): Timing(
                step_seconds=8 / steps, error=own, device="abacus", sitting=1
            )
            for steps, own in ((8, 0), (4, error))
        }
        write_timings(Path("runs/s"), timings)
        return json.loads(compare("study=s", "format=json").out)["verdicts"][0]

    exact, rough = verdict(0), verdict(0.05)
    assert (exact["outcome"], rough["outcome"]) == ("ahead", "unresolved")
    assert rough["high"] - exact["high"] == pytest.approx(0.05 / math.log(2), rel=1e-3)


@pytest.mark.parametrize("fault", ["the machine was busy", "mamba2 had a fallback kernel"])
def test_a_faulty_timing_trains_and_stores_nothing(satlab, clock, fault):
    clock["faults"] = [fault]
    assert fault in satlab("train", *UNTIMED, "budget.seconds=1", "study=s").err
    assert not list(Path("runs/s").glob("**/*.json"))


@pytest.mark.slow
def test_an_unsteady_timing_is_refused(satlab, clock, monkeypatch):
    times = (Pace(step_seconds=1 + n % 3, device="abacus") for n in count())
    monkeypatch.setattr("satlab.training.speed.SpeedMeter.pace", lambda *_: next(times))
    said = satlab("train", "-m", *UNTIMED, "budget.seconds=9", "arch=vanilla,satformer").err
    assert "only known to within" in said


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("budget.seconds=baseline", "needs a baseline"),
        ("budget.seconds=1 budget.steps=4", "Give only one"),
        ("budget.seconds=-1", "budget.seconds"),
        ("sweep=s.yaml budget.seconds=1", "the same trainer.kernels"),
    ],
)
def test_what_cannot_be_timed_is_refused(satlab, extra, message):
    Path("s.yaml").write_text("arms: {vanilla: [], san: [arch=san, trainer.kernels=torch]}")
    assert message in satlab("train", *UNTIMED, *extra.split()).err


@pytest.mark.slow
@pytest.mark.parametrize("way", ["trainer.devices=2", "hydra/launcher=parallel"])
def test_the_real_clock_times_in_other_processes(satlab, way):
    """The machine may well be busy here. Then that must be the reason given."""
    result = satlab("train", *UNTIMED, "budget.seconds=0.5", "study=s", way)
    if result.code:
        assert "the machine was busy" in result.err
    else:
        (own,) = json.loads(Path("runs/s/timings.json").read_text())["timings"].values()
        assert steps_by_arm() == {"vanilla": int(0.5 / own["step_seconds"])}


def test_the_load_of_other_programs_is_seen_and_our_own_is_not(monkeypatch):
    clocks = iter([(0, 0, 0), (10, 19, 20), (0, 0, 0), (10, 10, 20), (0, 0, 0), (10, 10, 20)])
    monkeypatch.setattr(timing.Load, "_clocks", lambda _: next(clocks))
    monkeypatch.setattr(timing, "_allowed_cores", lambda: [0, 1])
    found = []
    for ranks in (1, 1, 2):
        (load := timing.Load(ranks=ranks)).stop()
        found.append(load.is_busy)
    assert found == [False, True, False]


@pytest.mark.slow
def test_real_load_is_seen():
    spin = [sys.executable, "-c", "while True: pass"]
    others = [subprocess.Popen(spin) for _ in timing._allowed_cores()]
    try:
        with timing.watching_load() as load:
            time.sleep(1)
    finally:
        for process in others:
            process.kill()
            process.wait()
    assert load.is_busy


def test_speed_ups_by_flops_and_by_the_clock(store, compare):
    """The arm needs 1/1.5 of the compute at every budget, and its steps take twice as long."""

    def fill(pace):
        for steps in (6, 12, 24, 48):
            for name, gain, seconds in (("vanilla", 1, 1), ("new", 1.5, 2)):
                losses = [2 + seed / 50 + 3 * (gain * steps) ** -0.3 for seed in range(3)]
                fields = {"steps": steps, "pace": {"step_seconds": seconds, "device": "d"} | pace}
                store(
                    f"{name},n={steps}", losses, f"{steps:02}{name.encode().hex():0<8.8}", **fields
                )

    def row():
        table = compare("study=s", "baseline=vanilla,n=12").out.partition("Speed-ups")[2]
        return next(line for line in table.splitlines() if line.startswith("new,n=12"))

    fill({})
    assert row().split()[2:] == ["2.00", "1.50", "[1.50,", "1.50]", "0.75", "[0.75,", "0.75]"]
    for path in Path("runs/s").glob("*/run.json"):
        path.write_text(path.read_text().replace('"d"}', '"d", "faults": ["it rained"]}'))
    assert row().endswith("1.50 [1.50, 1.50]  none: it rained")


def test_a_speed_from_a_busy_machine_gets_no_verdict(store, compare):
    store("vanilla", [3.0, 3.1])
    store("new", [3.0, 3.2], pace={"step_seconds": 1, "device": "d", "faults": ["it rained"]})
    said = compare("study=s", "metric=[val_loss,tokens_per_second]", "format=json").out
    loss, speed = json.loads(said)["verdicts"]
    assert loss["low"] is not None and speed["low"] is None
    assert "it rained" in speed["verdict"]
