"""The report's tables, apart from any format."""

from collections.abc import Container, Sequence
from statistics import fmean
from typing import Any

from satlab.study.clock import speed_ups
from satlab.study.differences import model_differences, other_differences
from satlab.study.report.formats import Column, Table, columns_from
from satlab.study.results import UNKNOWN, Arm, Results, Run
from satlab.study.scaling import Estimate, Multiple, Scaling, ScalingFit
from satlab.study.verdicts import Comparison, Verdict


def verdict_table(verdicts: Sequence[Verdict]) -> Table:
    rows = []
    for verdict in verdicts:
        figures: list[Any] = [0, *[None] * 5]
        if found := verdict.judgement:
            seeds, (low, high) = len(found.paired.by_seed), verdict.interval or (None, None)
            level = 1 - found.shown_alpha if verdict.interval else None
            figures = [seeds, found.paired.mean, low, high, level, found.p_holm]
        names = verdict.arm.label, verdict.baseline.label, str(verdict.metric)
        rows.append([*names, *figures, str(verdict), verdict.seeds_needed, verdict.margin])
    columns = columns_from(
        "arm", "baseline", "metric", "seeds:d", "difference:+.4f", "low:+.4f", "high:+.4f",
        "level:.1%", "p (Holm):.2g", "verdict", "seeds needed", "margin:.3g",
    )  # fmt: skip
    return Table("verdicts", "Differences", columns, rows)


def summary_table(comparisons: Sequence[Comparison]) -> Table:
    """Make the table for a paper: each arm's mean and difference in each metric.

    Above each arm stands its baseline on the same seeds, so that the two means
    give the difference.
    """
    by_metric = [comparison.verdicts for comparison in comparisons]
    headers = [str(own.metric) if own.metric.axis else own.metric.name for own in comparisons]
    blocks: dict[tuple[Any, ...], list[list[Any]]] = {}
    for of_arm in zip(*by_metric, strict=True):
        seeds = len(of_arm[0].paired_seeds) or None
        above: list[Any] = [of_arm[0].baseline.label, seeds]
        own: list[Any] = [of_arm[0].arm.label, seeds]
        for verdict, comparison in zip(of_arm, comparisons, strict=True):
            point = "" if verdict.metric == comparison.metric else f", in {verdict.metric}"
            above += [verdict.baseline_mean, f"baseline{point}"]
            own += _mean_and_difference(verdict)
        blocks.setdefault(tuple(above), []).append(own)
    columns = columns_from("arm", "seeds:d")
    for header, comparison in zip(headers, comparisons, strict=True):
        columns += [Column(header, comparison.metric.form), Column(f"difference in {header}")]
    rows = [row for above, arms in blocks.items() for row in (list(above), *arms)]
    return Table("summary", "Summary", columns, rows)


def _mean_and_difference(verdict: Verdict) -> list[Any]:
    if not verdict.judgement or verdict.baseline_mean is None:
        return [None, str(verdict)]
    mean, form = verdict.judgement.paired.mean, f"+{verdict.metric.form}"
    interval = f" [{ends[0]:{form}}, {ends[1]:{form}}]" if (ends := verdict.interval) else ""
    return [verdict.baseline_mean + mean, f"{mean:{form}}{interval} {verdict}"]


def error_table(comparison: Comparison) -> Table:
    rows = [
        [verdict.arm.label, verdict.baseline.label, verdict.paired.mean, *errors, errors.text_share]
        for verdict in comparison.verdicts
        if verdict.paired and (errors := verdict.errors)
    ]
    columns = columns_from(
        "arm", "baseline", "difference:+.4f", "error from seeds:.4f", "error from text:.4f",
        "text's share of the variance:.0%",
    )  # fmt: skip
    return Table("errors", "Standard errors, from the seeds and from the text", columns, rows)


def seed_table(comparison: Comparison) -> Table:
    """List each seed's value for each arm, or the reason why it has none."""
    results = comparison.results
    groups = {arm: group for group in comparison.groups for arm in group.arms}
    arms = [arm for arm in results.arms if comparison.asked.for_arm(arm) is comparison.asked]
    seeds = list(dict.fromkeys(row.seed for arm in arms for row in arm.rows))
    if results.is_recorded:  # An outside table's seeds need not be numbers, and keep their order.
        seeds.sort()
    rows = []
    for arm in arms:
        reasons = {r.seed: "no result" if r.status == UNKNOWN else r.status for r in arm.rows}
        cells = reasons | groups.get(arm, comparison.groups[0]).values(arm)
        rows.append([arm.label, *map(cells.get, seeds)])
    columns = [Column("arm"), *(Column(f"seed {seed}", comparison.metric.form) for seed in seeds)]
    return Table("seeds", f"Every seed's {comparison.metric.name}", columns, rows)


def matching_table(arms: Sequence[Arm]) -> Table:
    rows = []
    for arm in arms:
        record, model = arm.record, arm.record.definition["model"]
        shape: list[Any] = [None] * 3  # A whole model has none that satlab knows.
        if layers := model["layers"]:
            shape = [len(layers), model["d_model"], max(layer.get("d_ff", 0) for layer in layers)]
        counts = (
            record.params,
            record.params_active,
            record.params_non_embedding,
            record.counted_flops,
        )
        match = (record.match[key] for key in ("measure", "reference", "mismatch"))
        rows.append([arm.label, *shape, *counts, *match])
    columns = columns_from(
        "arm", "layers:d", "d_model:d", "d_ff:d", "parameters:,", "active:,",
        "non-embedding:,", "FLOPs per token:,", "matched in", "against", "mismatch:+.2%",
    )  # fmt: skip
    return Table("matching", "Matching", columns, rows)


def difference_table(comparison: Comparison) -> Table:
    rows = [
        [
            verdict.arm.label,
            verdict.baseline.label,
            prefix + setting.key,
            str(setting.ours),
            str(setting.theirs),
        ]
        for verdict in comparison.verdicts
        for prefix, find in (("model: ", model_differences), ("", other_differences))
        for setting in find(verdict.arm, verdict.baseline)
    ]
    columns = columns_from("arm", "baseline", "setting", "in the arm", "in the baseline")
    return Table("settings", "Every setting that differs", columns, rows)


def cost_table(results: Results) -> Table:
    arms = results.arms
    rows: list[list[Any]] = []
    counted = {(arm.hash, n) for arm in (*arms, *results.superseded) for n in _seeds(arm)}
    for arm in arms:
        tokens, hours = 0, 0.0
        for run in arm.runs:
            own_tokens, seconds = _cost(run, counted)
            hardware = run.record.hardware
            tokens += own_tokens
            hours += hardware.get("devices", 1) * hardware.get("nodes", 1) * seconds / 3600
        names = ", ".join(sorted({run.record.hardware["name"] for run in arm.runs}))
        flops = float(tokens * arm.record.counted_flops)
        tuning = _tuning_flops(arm, results, counted)
        rows.append([arm.label, len(arm.runs), tokens, flops, hours, tuning, names])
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


def _seeds(arm: Arm) -> list[int]:
    return [run.record.seed for run in arm.runs]


def _tuning_flops(arm: Arm, results: Results, counted: Container[tuple[str, int]]) -> float:
    if not (tuning := arm.tuning):
        return 0.0
    per_step = arm.flops / arm.record.steps  # for trials that have not recorded their own
    trials = sum(t.flops or t.steps * per_step for t in tuning.trials if t.status != "waiting")
    earlier = (old for old in results.superseded if old.hash in tuning.superseded)
    runs = (run for old in earlier for run in old.runs)
    return trials + sum(_cost(run, counted)[0] * run.record.counted_flops for run in runs)


def _cost(run: Run, counted: Container[tuple[str, int]]) -> tuple[int, float]:
    """Returns its tokens and seconds, less those taken over from a run that is counted too."""
    ends = run.folder.metrics.read(most=2)
    tokens, seconds = (ends[-1]["tokens"], ends[-1]["train_seconds"]) if ends else (0, 0)
    if (
        not (parent := run.record.extended_from)
        or (parent.arm_hash, run.record.seed) not in counted
    ):
        return tokens, seconds
    shared = parent.step * int(run.record.definition["batch_tokens"])
    near = run.folder.metrics.around("train_seconds", shared)
    before = max((line["train_seconds"] for line in near if line["tokens"] <= shared), default=0)
    return max(0, tokens - shared), seconds - before


def speed_up_table(comparison: Comparison, scaling: Scaling) -> Table:
    def shown(ratio: Estimate | None) -> str | None:
        interval = " [{:.2f}, {:.2f}]".format(*ratio.interval) if ratio and ratio.interval else ""
        return f"{ratio.mean:.2f}{interval}" if ratio else None

    rows = []
    for own in speed_ups(comparison, scaling):
        labels = [arm.label for arm in own.verdict.both]
        step = own.step_seconds[0] / own.step_seconds[1] if own.step_seconds else None
        by_clock = f"none: {own.obstacle}" if own.obstacle else shown(own.by_clock)
        rows.append([*labels, step, shown(own.by_flops), by_clock, own.note])
    columns = columns_from(
        "arm", "baseline", "time of a step:.2f", "by FLOPs", "by the clock", "note"
    )
    return Table("speed_ups", "Speed-ups to the same loss, as multiples", columns, rows)


def scaling_tables(scaling: Scaling) -> list[Table]:
    return [_law_table(scaling.fits), _multiple_table(scaling.multiples)]


def _law_table(fits: Sequence[ScalingFit]) -> Table:
    rows = [
        [
            fit.name,
            len(fit.arms),
            len(fit.laws),
            *_with_interval(fit.estimate("exponent")),
            *_with_interval(fit.estimate("floor")),
            fmean(law.residual for law in fit.laws.values()),
        ]
        for fit in fits
        if fit.laws
    ]
    columns = columns_from(
        "arm", "points:d", "seeds:d", "exponent:.4f", "exponent low:.4f", "exponent high:.4f",
        "floor:.3f", "floor low:.3f", "floor high:.3f", "residual:.4f",
    )  # fmt: skip
    return Table("scaling", "Fits of loss = floor + scale x FLOPs^-exponent", columns, rows)


def _multiple_table(multiples: Sequence[Multiple]) -> Table:
    rows = []
    for arm, baseline, ratio, is_extrapolated in multiples:
        cells: list[Any] = [None, None, None, "out of the fit's reach"]
        if ratio:
            cells = [*_with_interval(ratio), "extrapolated" if is_extrapolated else ""]
        rows.append([arm.label, baseline, arm.flops, *cells])
    columns = columns_from(
        "arm", "baseline", "FLOPs:.3g", "times as many:.2f", "low:.2f", "high:.2f", "note"
    )
    return Table("compute", "The compute that the baseline needs to match an arm", columns, rows)


def _with_interval(estimate: Estimate) -> list[float | None]:
    return [estimate.mean, *(estimate.interval or (None, None))]
