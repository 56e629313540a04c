"""Train a round of seeds, compare, and add seeds only to the comparisons that are still open.

All its state is in the study's folder, so the same command goes on from wherever it stopped.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from satlab.errors import SatlabError, counted
from satlab.launch.launcher import Launcher
from satlab.log import log
from satlab.runs.job import Job
from satlab.runs.sweeps import SeedPlan, Sweep, read_sweeps, save_sweep
from satlab.spec.plan import RunPlan
from satlab.sweep.file import Seeds
from satlab.sweep.rounds import Rounds

ENDED = {"finished", "diverged"}

Run = tuple[str, int]  # an arm's hash and a seed


def check_plan(sweeps: Mapping[Path, Sweep]) -> None:
    from satlab.study.baselines import planned_pairs

    if len(sweeps) > 1:
        raise SatlabError("A sweep that adds seeds needs all of its arms in one study.")
    (sweep,) = sweeps.values()
    if not planned_pairs(sweep):
        labels = ", ".join(dict.fromkeys(role.label for role in sweep.roles))
        raise SatlabError(
            "A sweep that adds seeds needs an arm to compare with its baseline, which is "
            f"{sweep.baseline or 'vanilla'}. Give two arms, and seeds.baseline= one of: {labels}."
        )


def seed_rounds(
    first: Sequence[Job[RunPlan]], seeds: Seeds, sweeps: Mapping[Path, Sweep], launcher: Launcher
) -> Rounds:
    """`first` has each arm's first seeds."""
    ((study, sweep),) = sweeps.items()
    sweep.plan = plan = _plan(sweep, seeds)
    arms = {job.arm_hash: job for job in first}
    runs: dict[Run, Job[RunPlan]] = {}
    new = [(job.arm_hash, job.seed) for job in first]
    if plan.flops and (least := sum(job.plan.flops for job in first)) > plan.flops:
        raise SatlabError(
            f"The first {plan.min} seeds take {least:.3g} FLOPs, which is more than "
            f"seeds.flops={plan.flops:g}. Raise that, or lower the budget of a run."
        )
    new += [run for run in _asked_earlier(study, plan) if run[0] in arms and run not in new]
    while True:
        for arm_hash, seed in new:
            runs[arm_hash, seed] = arms[arm_hash].with_config(seed=seed)
        for role in (role for role in sweep.roles if not role.held_back):
            role.seeds = sorted(seed for arm_hash, seed in runs if arm_hash == role.arm_hash)
        save_sweep(study, sweep)
        if not new:
            break
        yield (jobs := [runs[run] for run in sorted(new, key=lambda run: run[1])])
        if any(job.status() not in ENDED for job in jobs):
            log.info(
                "\nSome runs of this round have not ended. The same command goes on from here."
            )
            break
        open_pairs = _look(study, sweep)
        per_round = seeds.per_round or _seeds_that_fit(launcher, open_pairs, arms)
        new = _next_runs(plan, open_pairs, runs, arms, per_round)


def _plan(sweep: Sweep, seeds: Seeds) -> SeedPlan:
    from satlab.study.baselines import planned_pairs
    from satlab.study.statistics import planned_level

    pairs = planned_pairs(sweep)
    level = planned_level(seeds.min, seeds.max, len(pairs))
    limits = seeds.model_dump(include={"first", "min", "max", "flops"})
    return SeedPlan(level=level, pairs=pairs, **limits)


def _asked_earlier(study: Path, plan: SeedPlan) -> list[Run]:
    roles = (role for sweep in read_sweeps(study) if sweep.plan for role in sweep.roles)
    asked = ((role.arm_hash, seed) for role in roles for seed in role.seeds if seed in plan.seeds)
    return list(dict.fromkeys(asked))


def _look(study: Path, sweep: Sweep) -> list[tuple[str, str]]:
    """Log each comparison's verdict so far, and return those that more seeds could decide."""
    from satlab.study.looks import look  # SciPy takes a second to load.

    assert sweep.plan
    verdicts = look(study, sweep)
    log.info("")
    open_pairs = []
    for verdict in verdicts:
        tried, paired = len(verdict.expected_seeds), len(verdict.paired_seeds)
        both = f"{verdict.arm.label} against {verdict.baseline.label}"
        said = f"{both}, after {counted(tried, 'seed')}"
        if verdict.is_decided or not verdict.is_comparable or tried == sweep.plan.max:
            log.info(f"{said}: {verdict}.")
        elif 2 * paired < tried:
            log.info(f"{said}: most have diverged, so it gets no more.")
        else:
            log.info(f"{said}: not decided yet.")
            open_pairs.append(verdict.hashes)
    return open_pairs


def _seeds_that_fit(
    launcher: Launcher, open_pairs: Sequence[tuple[str, str]], arms: Mapping[str, Job[RunPlan]]
) -> int:
    """More than one seed a round may train runs in vain, so it is only for idle devices."""
    needed = [arms[arm_hash] for arm_hash in set(chain(*open_pairs))]
    return max(1, launcher.jobs_at_once(needed) // len(needed)) if needed else 1


def _next_runs(
    plan: SeedPlan,
    open_pairs: Sequence[tuple[str, str]],
    runs: Mapping[Run, Job[RunPlan]],
    arms: Mapping[str, Job[RunPlan]],
    per_round: int,
) -> list[Run]:
    """Every open comparison gets its next seed, or none does, so the limit favours no arm."""
    new: list[Run] = []
    for _ in range(per_round):
        known, wanted = {*runs, *new}, []
        for pair in open_pairs:
            lacking = (
                [(arm, seed) for arm in pair if (arm, seed) not in known] for seed in plan.seeds
            )
            wanted += next(filter(None, lacking), [])
        wanted = list(dict.fromkeys(wanted))
        total = sum(arms[arm_hash].plan.flops for arm_hash, _ in (*known, *wanted))
        if wanted and plan.flops and total > plan.flops:
            if not new:
                log.info(
                    f"Another round would pass seeds.flops={plan.flops:g}, so this is the end."
                )
            break
        new += wanted
    return new
