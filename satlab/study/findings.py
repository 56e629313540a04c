"""All that one `compare` has found, ready to be shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from satlab.runs.sweeps import read_sweeps
from satlab.study.arms import load_arms
from satlab.study.baselines import group_by_baseline
from satlab.study.comparison import Comparison, judge_together, pair_up
from satlab.study.confounds import check_tests
from satlab.study.contrast import Contrast
from satlab.study.ladders.of_study import outlook_of
from satlab.study.ladders.outlook import Outlook, Wanted
from satlab.study.metric import LOSS, Metric
from satlab.study.notes import look_at, notes_on
from satlab.study.scaling import Scaling, fit_scaling


@dataclass(frozen=True)
class Findings:
    comparisons: list[Comparison]  # one for each metric, with the main one first
    scaling: Scaling
    outlook: Outlook
    notes: list[str]
    has_grown: bool  # or changed its plan, after an earlier comparison

    @property
    def main(self) -> Comparison:
        return self.comparisons[0]

    @property
    def contrasts(self) -> list[Contrast]:
        return [contrast for one in self.comparisons for contrast in one.contrasts]


def find(
    study: Path,
    metrics: Sequence[Metric],
    primary: str | None,
    baseline: str | None,
    margin: float | None,
    tests: Sequence[str],
    wanted: Wanted,
) -> Findings:
    """`margin` is for the primary metric, or else for the first."""
    sweeps = read_sweeps(study)
    arms = load_arms(study, sweeps)
    for metric in metrics:
        metric.check_exists(arms)
    check_tests([*tests, *(key for sweep in sweeps for key in sweep.tests)])
    by_baseline = group_by_baseline(arms, sweeps, baseline)
    if not primary and any(sweep.plan for sweep in sweeps) and Metric() in metrics:
        primary = LOSS  # which the plan has named beforehand
    first, *others = sorted(metrics, key=lambda metric: metric.name != primary)
    main = pair_up(arms, sweeps, by_baseline, first, margin, tests)
    further = [pair_up(arms, sweeps, by_baseline, metric, None, tests) for metric in others]
    if primary:
        comparisons = [*judge_together([main]), *judge_together(further, is_secondary=True)]
    else:
        comparisons = judge_together([main, *further])
    notes = notes_on(study, comparisons[0], margin)
    notes += [note for one in comparisons[1:] for note in notes_on(study, one, None)]
    has_grown = any(look_at(study, one) for one in comparisons)
    scaling, outlook = fit_scaling(comparisons[0]), outlook_of(study, comparisons[0], wanted)
    notes = list(dict.fromkeys([*notes, *outlook.notes]))
    return Findings(comparisons, scaling, outlook, notes, has_grown)
