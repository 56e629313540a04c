"""What is found of each arm against its baseline, and the words for it."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from satlab.errors import counted
from satlab.study.baselines import Pairing
from satlab.study.confounds import Confound
from satlab.study.differences import is_matched, unequal_embeddings, unequal_spending
from satlab.study.failures import Failures
from satlab.study.interpolation import read_values
from satlab.study.results import BROKEN, LOSS, SOLVED, Arm, Metric, Plan, Results, Seed
from satlab.study.statistics import DECIDED, MAX_SEEDS, Judgement, Paired, text_variance

WITHOUT_VERDICT = {
    "one seed": "no verdict from one seed",
    "too few seeds": "no verdict before the first round of seeds has finished",
    "no variation": "no verdict, since every seed gives the same difference",
}
EQUAL_BUDGET = 1.05
AT_THESE_RATES = "at these learning rates"
IF_UNTUNED = {"better": "ahead", "worse": "behind", "equivalent": "close"}


class Errors(NamedTuple):
    """The standard errors of a mean difference."""

    seeds: float  # on which its interval rests
    text: float  # which further seeds would not lower

    @property
    def text_share(self) -> float:
        return self.text**2 / (self.text**2 + self.seeds**2)


@dataclass(frozen=True)
class Verdict:
    """One arm against its baseline, in one metric. As text, it is the outcome with its caveats."""

    arm: Arm
    baseline: Arm
    metric: Metric
    margin: float | None  # in the units of its metric
    plan: Plan | None  # that chose the number of either one's seeds
    expected_seeds: set[Seed]
    is_comparable: bool
    confounds: list[Confound]
    claim: str | None
    # Whether it is meant to hold at each arm's best rates, and any reasons why it does not.
    is_about_tuning: bool
    untuned: list[str]
    paired: Paired | None = None
    baseline_mean: float | None = None  # over the seeds that are paired
    judgement: Judgement | None = None
    is_secondary: bool = False
    obstacle: str | None = None  # to any verdict, such as a busy machine

    def __str__(self) -> str:
        # A verdict gets quoted without the report's notes, so it carries its caveats.
        if (self.judgement or self.is_unstable) and self.caveats:
            return f"{self.outcome} ({', '.join(self.caveats)})"
        return self.outcome

    @property
    def both(self) -> tuple[Arm, Arm]:
        return self.arm, self.baseline

    @property
    def is_tuned(self) -> bool:
        """Whether its interval allows for what either arm might gain at its best rates."""
        return self.is_about_tuning and not self.untuned and not self.is_on_task

    @property
    def is_on_task(self) -> bool:
        """Whether it compares the shares of seeds that solve a task."""
        return bool(self.baseline.task) and self.metric.name == SOLVED

    @property
    def loser_of_task(self) -> Arm | None:
        """The side that has been found to solve their task less often."""
        if not self.is_on_task or not self.is_decided or not self.paired:
            return None
        return self.baseline if self.paired.mean > 0 else self.arm

    @property
    def is_exact(self) -> bool:
        return self.paired is not None and self.paired.is_exact

    @property
    def is_tested(self) -> bool:
        """Whether it has a share in the correction. A size has one only if the seeds change it."""
        is_size = self.is_exact or (self.metric.is_size and not self.paired)
        return self.is_comparable and not is_size

    @property
    def hashes(self) -> tuple[str, str]:
        return self.arm.hash, self.baseline.hash

    @property
    def outcome(self) -> str:
        if self.obstacle:
            return f"no verdict, since {self.obstacle}"
        if self.is_unstable:
            return "unstable"
        if self.judgement:
            return outcome_in_words(self.judgement, self.metric, bool(self.untuned))
        if not self.is_comparable:
            return "not comparable"
        return "no finished seed in common" if self.arm.is_recorded else "no seed in common"

    @cached_property
    def failures(self) -> Failures:
        return Failures.of(self.both, self.expected_seeds, self.metric.name)

    @property
    def is_unstable(self) -> bool:
        found = self.judgement
        word = outcome_in_words(found, self.metric, is_untuned=False) if found else None
        is_at_stake = self.is_comparable and not self.is_exact and not self.obstacle
        return is_at_stake and self.failures.overrule(word)

    @property
    def is_unplanned(self) -> bool:
        """Whether its seeds are others than those of its first design."""
        return bool(self.paired and not self.is_exact and self.paired.rule.kind == "unplanned")

    @property
    def is_decided(self) -> bool:
        return self.judgement is not None and self.judgement.outcome in DECIDED

    @property
    def paired_seeds(self) -> list[Seed]:
        return list(self.paired.by_seed) if self.paired else []

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        return self.judgement.shown_interval if self.judgement else None

    @property
    def seeds_needed(self) -> str:
        if not self.judgement or self.outcome != "unresolved":
            return ""
        if seeds := self.judgement.seeds_needed:
            return f"about {seeds}"
        return "" if self.needs_trials or self.is_on_task else f"over {MAX_SEEDS:,}"

    @property
    def needs_trials(self) -> bool:
        """Whether the allowance for tuning is what keeps it open."""
        if not (found := self.judgement) or found.outcome != "unresolved" or not self.is_tuned:
            return False
        is_out_of_reach = not found.seeds_needed and found.paired.as_trained.seeds_needed(
            found.alpha
        )
        return bool(is_out_of_reach or found.blocking_sides())

    @cached_property
    def inequalities(self) -> list[str]:
        """The caveats on how the two were trained and measured, whatever their results."""
        if not self.arm.is_recorded:
            return _unequal_budgets(*self.both)
        return [
            *(["confounded"] if self.confounds else []),
            *([] if is_matched(*self.both) else ["unmatched"]),
            *unequal_embeddings(*self.both),
            *unequal_spending(*self.both),
            *_cut_items(self.both, self.metric),
        ]

    @cached_property
    def caveats(self) -> list[str]:
        is_ranked = self.is_decided and not self.is_unstable
        caveats = [AT_THESE_RATES] if self.untuned and is_ranked else []
        caveats += ["exact"] if self.is_exact else []
        caveats += self.inequalities
        broken = [row for row in (*self.arm.rows, *self.baseline.rows) if row.status in BROKEN]
        if self.is_unstable:
            caveats.append(str(self.failures))
        else:
            counts = Counter(row.status for row in broken)
            caveats += [f"{counts[status]} {status}" for status in BROKEN if counts[status]]
        missing = self.expected_seeds - {row.seed for row in broken} - set(self.paired_seeds)
        # The notes list a recorded arm's missing seeds, so only an interval needs the caveat.
        if missing and (self.interval or not self.arm.is_recorded):
            caveats.append(f"{len(missing)} missing")
        if self.is_secondary:
            caveats.append("secondary")
        return caveats

    @cached_property
    def errors(self) -> Errors | None:
        """The standard errors of a difference in the final validation loss, from two seeds on."""
        is_final_loss = self.metric.name == LOSS and not self.metric.axis
        if not is_final_loss or not self.arm.is_recorded or not self.paired:
            return None
        seeds = self.paired_seeds
        ours, theirs = (
            [run.stretches for run in side.runs if run.record.seed in seeds]
            for side in (self.arm, self.baseline)
        )
        if not self.paired.is_testable or not all([*ours, *theirs]):
            return None
        variance = text_variance(ours, theirs)
        if variance is None:
            return None
        return Errors(self.paired.spread / math.sqrt(len(seeds)), math.sqrt(variance))


def _cut_items(arms: Sequence[Arm], metric: Metric) -> list[str]:
    """Say how much of a benchmark did not fit into the context, in the run that lost the most."""
    findings = [run.evaluation(metric.name) for arm in arms for run in arm.finished]
    counts = [
        (row.get("cut", 0), row["items"])
        for finding in findings
        for row in finding.get("scores", ())
        if re.fullmatch(rf"{re.escape(row['task'])}(-\d+shot)?(-first\d+)?/.*", metric.name)
    ]
    cut, items = max(counts, default=(0, 0))
    caveats = [f"{cut} of {items} items cut"] if cut else []
    if shortened := max((finding.get("shortened_answers", 0) for finding in findings), default=0):
        caveats.append(f"{counted(shortened, 'answer')} cut short")
    return caveats


def _unequal_budgets(arm: Arm, baseline: Arm) -> list[str]:
    """An outside table may give tokens or FLOPs. The budgets are equal if either is."""
    ratios = {key: n / baseline.spent[key] for key, n in arm.spent.items() if key in baseline.spent}
    if any(abs(math.log(ratio)) < math.log(EQUAL_BUDGET) for ratio in ratios.values()):
        return []
    return [f"{ratio:.2f} times the {key}" for key, ratio in ratios.items()][:1]


def outcome_in_words(judgement: Judgement, metric: Metric, is_untuned: bool) -> str:
    """Say `better` or `worse` where the metric has a known direction, and the arms are tuned."""
    word = WITHOUT_VERDICT.get(judgement.outcome, judgement.outcome)
    if word in ("lower", "higher") and metric.better:
        word = "better" if word == metric.better else "worse"
    return IF_UNTUNED.get(word, word) if is_untuned else word


@dataclass(frozen=True)
class Group:
    """A baseline, and the verdicts against it."""

    baseline: Arm
    metric: Metric
    verdicts: list[Verdict]

    @property
    def arms(self) -> list[Arm]:
        return [self.baseline, *(verdict.arm for verdict in self.verdicts)]

    @property
    def is_on_task(self) -> bool:
        return bool(self.baseline.task) and self.metric.name == SOLVED

    def values(self, arm: Arm) -> dict[Seed, float]:
        """Returns each seed's value. Between records it is the baseline's plus the paired
        difference, so that two arms' values share the error of interpolating."""
        values = read_values(self.metric, arm)
        if not self.metric.axis:
            return values
        for verdict in self.verdicts:
            if verdict.arm is arm and verdict.paired:
                base, gaps = read_values(self.metric, self.baseline), verdict.paired.by_seed
                values |= {seed: base[seed] + gaps[seed] for seed in gaps.keys() & base.keys()}
        return values


@dataclass(frozen=True)
class Comparison:
    """Every verdict in one metric."""

    results: Results
    pairing: Pairing
    metrics: dict[Arm, Metric]  # by baseline, since each group has its own `common` point
    verdicts: list[Verdict]
    asked: Metric  # before `common`, or different tokenizers, have changed it
    # The comparisons that its correction covers, those of other metrics and commands included.
    family_size: int = 0

    @property
    def metric(self) -> Metric:
        return self.metrics[self.pairing.baselines[0]]

    def pending_for(self, tests: int) -> int:
        """How many tests to add to another family, so that what else was tried widens it alike."""
        widening = max(1, self.family_size / max(1, len(self.verdicts)))
        return math.ceil(tests * widening) - tests

    @cached_property
    def groups(self) -> list[Group]:
        groups = {base: Group(base, metric, []) for base, metric in self.metrics.items()}
        for verdict in self.verdicts:
            groups[verdict.baseline].verdicts.append(verdict)
        return list(groups.values())
