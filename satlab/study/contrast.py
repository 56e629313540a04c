"""One arm against its baseline, as a report shows it, whatever trained the two."""

from collections.abc import Sequence
from dataclasses import dataclass

from satlab.study.metric import Metric
from satlab.study.statistics import MAX_SEEDS, Judgement

WITHOUT_VERDICT = {
    "one seed": "no verdict from one seed",
    "too few seeds": "no verdict before the first round of seeds has finished",
    "no variation": "no verdict, since every seed gives the same difference",
}


@dataclass(frozen=True)
class Contrast:
    arm: str
    baseline: str
    metric: Metric
    judgement: Judgement | None
    baseline_mean: float | None = None  # over the seeds that are paired
    margin: float | None = None
    caveats: Sequence[str] = ()
    claim: str | None = None
    obstacle: str = "no finished seed in common"  # why there is no judgement

    @property
    def outcome(self) -> str:
        if not self.judgement:
            return self.obstacle
        outcome = self.judgement.outcome
        if outcome in ("lower", "higher") and self.metric.better:
            return "better" if outcome == self.metric.better else "worse"
        return WITHOUT_VERDICT.get(outcome, outcome)

    @property
    def verdict(self) -> str:
        """The verdict has its caveats in it, since it gets quoted without the notes."""
        if self.judgement and self.caveats:
            return f"{self.outcome} ({', '.join(self.caveats)})"
        return self.outcome

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.judgement.shown_interval if self.judgement else None

    @property
    def seeds_needed(self) -> str:
        if not self.judgement or self.judgement.outcome != "unresolved":
            return ""
        return f"about {n}" if (n := self.judgement.seeds_needed) else f"over {MAX_SEEDS:,}"
