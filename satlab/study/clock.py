"""How long an arm's step takes, and how much sooner it reaches a loss than its baseline."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from satlab.study.differences import timing_error
from satlab.study.laws import MIN_POINTS, Law, compute_multiple
from satlab.study.results import LOSS, Arm, Metric
from satlab.study.scaling import Estimate, Scaling, estimate_ratio
from satlab.study.verdicts import Comparison, Verdict


class SpeedUp(NamedTuple):
    """What the baseline needs for a loss over what the arm needs. Above 1, the arm is ahead."""

    verdict: Verdict
    by_flops: Estimate | None
    note: str
    step_seconds: Sequence[float]  # of the arm and the baseline, if they can be compared
    obstacle: str | None  # to comparing them

    @property
    def by_clock(self) -> Estimate | None:
        if not self.step_seconds or not self.by_flops:
            return None
        ours, theirs = (
            arm.flops / arm.record.steps / seconds
            for arm, seconds in zip(self.verdict.both, self.step_seconds, strict=True)
        )
        mean, interval = self.by_flops
        error = 1 + timing_error(*self.verdict.both)
        faster = ours / theirs
        widened = interval and (interval[0] * faster / error, interval[1] * faster * error)
        return Estimate(mean * faster, widened)


def speed_ups(comparison: Comparison, scaling: Scaling) -> Iterator[SpeedUp]:
    """A loss curve cannot stand in for a law, since a run's middle is not a shorter run's end."""
    for verdict in comparison.verdicts if comparison.results.is_recorded else ():
        if verdict.metric != Metric(LOSS) or not verdict.paired_seeds or verdict.is_unstable:
            continue
        fit = next((fit for fit in scaling.fits if verdict.baseline in fit.arms and fit.laws), None)
        ratio, note = None, f"needs the baseline at {MIN_POINTS} budgets"
        if fit and (ratio := _by_law(verdict, fit.laws)):
            is_within = fit.arms[0].flops <= ratio.mean * verdict.arm.flops <= fit.arms[-1].flops
            note = "" if is_within else "extrapolated"
        elif fit:
            note = "out of the fit's reach"
        yield SpeedUp(verdict, ratio, note, *step_times(verdict.both))


def step_times(arms: Sequence[Arm]) -> tuple[list[float], str | None]:
    """Returns each arm's seconds for a step, or else the reason why they cannot be compared."""
    timings = [arm.timing for arm in arms if arm.timing]
    if len(timings) == len(arms) and len({timing.sitting for timing in timings}) == 1:
        return [timing.step_seconds for timing in timings], None
    paces = [[run.record.pace for run in arm.finished if run.record.pace] for arm in arms]
    if not all(paces):
        return [], "an arm has no timed run"
    sound = [[pace for pace in own if not pace.faults] for own in paces]
    if not all(sound):
        return [], min(fault for own in paces for pace in own for fault in pace.faults)
    if len({pace.device for own in sound for pace in own}) > 1:
        return [], "the runs had other devices or settings"
    return [median(pace.step_seconds for pace in own) for own in sound], None


def _by_law(verdict: Verdict, laws: Mapping[int, Law]) -> Estimate | None:
    """Both losses are read off the baseline's law, so that what the law misses cancels."""
    logs = {}
    for seed in (seed for seed in verdict.paired_seeds if seed in laws):
        ours, theirs = (laws[seed].flops(arm.final(LOSS)[seed]) / arm.flops for arm in verdict.both)
        if not (multiple := compute_multiple(ours, theirs)):
            return None
        logs[seed] = math.log(multiple)
    return estimate_ratio(logs) if logs else None
