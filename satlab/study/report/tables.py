"""The report's tables, apart from any format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from satlab.study.arms import Arm
from satlab.study.comparison import Comparison
from satlab.study.contrast import Contrast
from satlab.study.differences import model_differences, other_differences
from satlab.study.histories import History
from satlab.study.metric import BITS
from satlab.study.scaling import Estimate, Scaling
from satlab.study.text_error import errors_of


class Column(NamedTuple):
    header: str
    form: str = ""  # for a number; text has none


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    columns: Sequence[Column]
    rows: list[list[Any]]

    @property
    def headers(self) -> list[str]:
        return [column.header for column in self.columns]

    def cells(self) -> list[list[str]]:
        return [
            [_text(value, column.form) for value, column in zip(row, self.columns, strict=True)]
            for row in self.rows
        ]


def _text(value: Any, form: str) -> str:
    return "" if value is None else value if isinstance(value, str) else format(value, form)


def columns_from(*described: str) -> list[Column]:
    """Each is a header, and for a number its format after a colon."""
    return [Column(*one.split(":")) for one in described]


def verdict_table(contrasts: Sequence[Contrast]) -> Table:
    rows = []
    for one in contrasts:
        figures: list[Any] = [0, *[None] * 5]
        if found := one.judgement:
            seeds, (low, high) = len(found.paired.by_seed), one.interval or (None, None)
            level = 1 - found.shown_alpha if one.interval else None
            figures = [seeds, found.paired.mean, low, high, level, found.p_holm]
        names = one.arm, one.baseline, str(one.metric)
        rows.append([*names, *figures, one.verdict, one.seeds_needed, one.margin])
    columns = columns_from(
        "arm", "baseline", "metric", "seeds:d", "difference:+.4f", "low:+.4f", "high:+.4f",
        "level:.1%", "p (Holm):.2g", "verdict", "seeds needed", "margin:.3g",
    )  # fmt: skip
    return Table("verdicts", "Differences", columns, rows)


def summary_table(by_metric: Sequence[Sequence[Contrast]]) -> Table:
    """The table for a paper: a row for each arm, and for each metric its mean and its difference.

    Each metric's contrasts are of the same arms, in the same order. Above each arm stands its
    baseline on the same seeds and in the same unit, so that the two means give the difference.
    """
    headers = [_header(contrasts) for contrasts in by_metric if contrasts]
    blocks: dict[tuple[Any, ...], list[list[Any]]] = {}
    for arm in zip(*by_metric, strict=True):
        seeds = len(found.paired.by_seed) if (found := arm[0].judgement) else None
        above: list[Any] = [arm[0].baseline, seeds]
        own: list[Any] = [arm[0].arm, seeds]
        for one, header in zip(arm, headers, strict=True):
            unit = "" if _header([one]) == header else f", in {_header([one])}"
            above += [one.baseline_mean, f"baseline{unit}"]
            own += _mean_and_difference(one)
        blocks.setdefault(tuple(above), []).append(own)
    columns = columns_from("arm", "seeds:d")
    for header in headers:
        columns += [Column(header, ".4f"), Column(f"difference in {header}")]
    rows = [row for above, arms in blocks.items() for row in (list(above), *arms)]
    return Table("summary", "Summary", columns, rows)


def _header(contrasts: Sequence[Contrast]) -> str:
    """An arm with another tokenizer is compared in bits per byte, and does not name the column."""
    metric = min((one.metric for one in contrasts), key=lambda metric: metric.name == BITS)
    return str(metric) if metric.axis else metric.name


def _mean_and_difference(one: Contrast) -> list[Any]:
    if not one.judgement or one.baseline_mean is None:
        return [None, one.verdict]
    mean = one.judgement.paired.mean
    interval = " [{:+.4f}, {:+.4f}]".format(*one.interval) if one.interval else ""
    return [one.baseline_mean + mean, f"{mean:+.4f}{interval} {one.verdict}"]


def error_table(comparison: Comparison) -> Table:
    rows = [
        [row.arm.label, row.baseline.label, row.paired.mean, *errors, errors.text_share]
        for row in comparison.rows
        if row.paired and (errors := errors_of(row))
    ]
    columns = columns_from(
        "arm", "baseline", "difference:+.4f", "error from seeds:.4f", "error from text:.4f",
        "text's share of the variance:.0%",
    )  # fmt: skip
    return Table("errors", "Standard errors, from the seeds and from the text", columns, rows)


def seed_table(comparison: Comparison) -> Table:
    groups = {arm: group for group in comparison.groups for arm in group.arms}
    seeds = sorted({seed for arm in comparison.arms for seed in arm.statuses})
    rows = []
    for arm in comparison.arms:
        cells = arm.statuses | groups.get(arm, comparison.groups[0]).values(arm)
        rows.append([arm.label, *map(cells.get, seeds)])
    return Table(
        "seeds",
        f"Every seed's {comparison.groups[0].metric.name}",
        columns_from("arm", *(f"seed {n}:.4f" for n in seeds)),
        rows,
    )


def matching_table(comparison: Comparison) -> Table:
    rows = []
    for arm in comparison.arms:
        record, model = arm.first, arm.first.definition["model"]
        d_ff = max(layer.get("d_ff", 0) for layer in model["layers"])
        counts = (
            record.params,
            record.params_active,
            record.params_non_embedding,
            record.counted_flops,
        )
        match = (record.match[key] for key in ("measure", "reference", "mismatch"))
        rows.append([arm.label, len(model["layers"]), model["d_model"], d_ff, *counts, *match])
    columns = columns_from(
        "arm", "layers:d", "d_model:d", "d_ff:d", "parameters:,", "active:,",
        "non-embedding:,", "FLOPs per token:,", "matched in", "against", "mismatch:+.2%",
    )  # fmt: skip
    return Table("matching", "Matching", columns, rows)


def difference_table(comparison: Comparison) -> Table:
    rows = [
        [row.arm.label, row.baseline.label, prefix + one.key, str(one.ours), str(one.theirs)]
        for row in comparison.rows
        for prefix, find in (("model: ", model_differences), ("", other_differences))
        for one in find(row.arm, row.baseline)
    ]
    columns = columns_from("arm", "baseline", "setting", "in the arm", "in the baseline")
    return Table("settings", "Every setting that differs", columns, rows)


def tuning_table(comparison: Comparison) -> Table:
    """A trial has its value in the column of the key that it tried."""
    stages = [(arm, one) for arm in comparison.arms if arm.trials for one in arm.trials.stages]
    keys = list(dict.fromkeys(stage.key for _, stage in stages))
    rows = [
        [
            arm.label,
            stage.seed,
            stage.steps,
            *(value if key == stage.key else None for key in keys),
            loss or "diverged",
            "chosen" if value == stage.rate else "",
        ]
        for arm, stage in stages
        for value, loss in stage.trials
    ]
    tried = (f"{key}:g" for key in keys)
    columns = columns_from("arm", "seed:d", "steps:,", *tried, "val_loss:.4f", "choice")
    return Table("tuning", "Tuning", columns, rows)


def cost_table(comparison: Comparison, histories: Mapping[Arm, list[History]]) -> Table:
    rows: list[list[Any]] = []
    hashes = {arm.first.arm_hash for arm in comparison.arms}
    for arm in comparison.arms:
        tokens, hours = 0, 0.0
        for history in histories[arm]:
            own_tokens, seconds = history.cost(hashes)
            hardware = history.run.record.hardware
            tokens += own_tokens
            hours += hardware.get("devices", 1) * hardware.get("nodes", 1) * seconds / 3600
        trials = (
            arm.trials.number_of_trials * arm.trials.steps / arm.first.steps if arm.trials else 0
        )
        names = ", ".join(sorted({run.record.hardware["name"] for run in arm.runs}))
        flops = float(tokens * arm.first.counted_flops)
        rows.append([arm.label, len(arm.runs), tokens, flops, hours, trials * arm.flops, names])
    rows.append(["all", *(sum(row[n] for row in rows) for n in range(1, 6)), ""])
    columns = columns_from(
        "arm",
        "runs:d",
        "tokens:,",
        "FLOPs:.3g",
        "device hours:.3g",
        "FLOPs of tuning:.3g",
        "device",
    )
    return Table("cost", "Cost", columns, rows)


def scaling_tables(scaling: Scaling) -> Iterator[Table]:
    def spread(estimate: Estimate) -> list[float | None]:
        return [estimate.mean, *(estimate.interval or (None, None))]

    fits = [
        [
            curve.name,
            len(curve.arms),
            len(curve.laws),
            *spread(curve.estimate("exponent")),
            *spread(curve.estimate("floor")),
            fmean(law.residual for law in curve.laws.values()),
        ]
        for curve in scaling.curves
        if curve.laws
    ]
    if fits:
        columns = columns_from(
            "arm", "points:d", "seeds:d", "exponent:.4f", "exponent low:.4f", "exponent high:.4f",
            "floor:.3f", "floor low:.3f", "floor high:.3f", "residual:.4f",
        )  # fmt: skip
        yield Table("scaling", "Fits of loss = floor + scale x FLOPs^-exponent", columns, fits)
    ratios = [
        [arm.label, baseline, arm.flops]
        + (
            [*spread(ratio), "extrapolated" if is_extrapolated else ""]
            if ratio
            else [None, None, None, "out of the fit's reach"]
        )
        for arm, baseline, ratio, is_extrapolated in scaling.equivalences
    ]
    if ratios:
        columns = columns_from(
            "arm", "baseline", "FLOPs:.3g", "times as many:.2f", "low:.2f", "high:.2f", "note"
        )
        yield Table(
            "compute", "The compute that the baseline needs to match an arm", columns, ratios
        )
