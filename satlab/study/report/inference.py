"""The report's section on what each arm costs to use, beside what it achieves."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from satlab.runs.evaluations import CACHE_PER_TOKEN, STATE, cache_metric, speed_metric
from satlab.study.differences import same_validation
from satlab.study.obstacles import why_no_verdict
from satlab.study.report.figures import style_of
from satlab.study.report.formats import Column, Table, columns_from
from satlab.study.report.sections import Drawing, Section
from satlab.study.results import ACCURACY, BITS, BROKEN, LOSS, Arm, Metric
from satlab.study.verdicts import Comparison, Group

PHASES = ("prefill", "decode")
MARKERS = "osD^vPX<>"
RING: Any = {
    "marker": "o", "markersize": 15, "color": "black", "fillstyle": "none", "linestyle": "none",
}  # fmt: skip
UNBEATEN = (
    "An arm is unbeaten in a cost if no other is as good in both that and {quality}, and better in "
    "one. This goes by the means over the seeds, and is no verdict."
)
SPEEDS = "Speeds are those of uncompiled PyTorch without fast kernels, and not of a server."


class Point(NamedTuple):
    """An arm's values on each seed."""

    arm: Arm
    costs: list[float]
    qualities: list[float]


class TradeOff(NamedTuple):
    """One cost against the loss, or against whatever else the comparison is about."""

    name: str
    unit: str
    cost: Metric
    quality: Metric
    points: list[Point]
    obstacle: str | None

    @property
    def unbeaten(self) -> list[Arm]:
        """An arm with broken runs beats no other, since its survivors flatter it."""
        if self.obstacle:
            return []
        means = {
            point.arm: (_badness(point.costs, self.cost), _badness(point.qualities, self.quality))
            for point in self.points
        }
        sound = [own for arm, own in means.items() if not _broken_runs(arm)]
        return [
            arm
            for arm, own in means.items()
            if not any(
                other != own and other[0] <= own[0] and other[1] <= own[1] for other in sound
            )
        ]


def _badness(values: Sequence[float], metric: Metric) -> float:
    # Sizes that are equal must stay so, however many seeds they are averaged over.
    mean = values[0] if len(set(values)) == 1 else fmean(values)
    return -mean if metric.better == "higher" else mean


def _broken_runs(arm: Arm) -> int:
    return sum(row.status in BROKEN for row in arm.rows)


def inference_section(comparison: Comparison) -> Section | None:
    arms = comparison.results.arms
    if not comparison.results.is_recorded:
        return None
    by_group = [(group, list(trade_offs(group))) for group in comparison.groups]
    by_group = [(group, found) for group, found in by_group if found]
    if not by_group:
        return None
    tables, drawings, remarks = [], [], []
    for number, (group, found) in enumerate(by_group, start=1):
        beside = f", beside {group.baseline.label}" if len(by_group) > 1 else ""
        name, title = f"inference-{number}", f"The cost of using it{beside}"
        tables.append(_trade_off_table(name, title, group, found))
        drawings.append(Drawing(name, title, partial(_draw, group, found)))
        remarks.append(UNBEATEN.format(quality=found[0].quality.name))
        for own in found:
            if own.obstacle:
                remarks.append(f"No arm is marked in {own.name}, since {own.obstacle}.")
            lacking = {arm.label: arm.why_lacking(own.cost.name) for arm in group.arms}
            remarks += [f"{label} {reason}." for label, reason in lacking.items() if reason]
        if len({own.record.precision for own in group.arms}) > 1:
            remarks.append("The arms differ in their precision, which changes every cost.")
    remarks += _cache_remarks(arms)
    if (speeds := _speed_table(arms)).rows:
        tables.append(speeds)
        remarks.append(SPEEDS)
    return Section(tables, list(dict.fromkeys(remarks)), drawings)


def trade_offs(group: Group) -> Iterator[TradeOff]:
    """The speeds are those of the largest cell that most of the arms have."""
    quality, baseline = _quality(group), group.baseline
    seq_len = baseline.record.definition["seq_len"]
    costs = [
        ("cache", "bytes per token", CACHE_PER_TOKEN),
        ("state", "bytes", STATE),
        ("total", f"bytes at {seq_len:,} tokens", cache_metric(seq_len)),
    ]
    if cells := [cell for arm in group.arms for cell in _speed_cells(arm)]:
        length, batch = max(cells, key=lambda cell: (cells.count(cell), cell))
        unit = f"tokens/s at {batch} x {length:,}"
        costs += [(phase, unit, speed_metric(phase, length, batch)) for phase in PHASES]
    alike = [
        arm
        for arm in group.arms
        if not quality.needs_same_text or same_validation(arm, baseline)[quality.name == BITS]
    ]
    for name, unit, cost in costs:
        values = ((arm, arm.final(cost), arm.final(quality.name)) for arm in alike or [baseline])
        points = [Point(arm, [*x.values()], [*y.values()]) for arm, x, y in values if x and y]
        if points:
            obstacle = why_no_verdict([point.arm for point in points], Metric(cost))
            obstacle = obstacle or why_no_verdict([point.arm for point in points], quality)
            yield TradeOff(name, unit, Metric(cost), quality, points, obstacle)


def _quality(group: Group) -> Metric:
    metric = group.metric
    if group.baseline.task:
        return Metric(ACCURACY, direction="higher")
    if metric.better and not (metric.axis or metric.is_of_speed or metric.is_of_inference):
        return metric
    sameness = (same_validation(arm, group.baseline) for arm in group.arms)
    return Metric(BITS if (False, True) in sameness else LOSS)


def _speed_cells(arm: Arm) -> list[tuple[int, int]]:
    pattern = speed_metric("prefill", r"(\d+)", r"(\d+)")
    matches = (re.fullmatch(pattern, name) for row in arm.rows for name in row.metrics)
    return sorted({(int(match[1]), int(match[2])) for match in matches if match})


def _mean(arm: Arm, metric: str) -> float | None:
    values = arm.final(metric).values()
    return fmean(values) if values else None


def _trade_off_table(name: str, title: str, group: Group, found: Sequence[TradeOff]) -> Table:
    quality, shown = found[0].quality.name, {point.arm for own in found for point in own.points}
    rows = [
        [
            arm.label,
            _mean(arm, quality) if arm in shown else None,
            *(_mean(arm, own.cost.name) for own in found),
            ", ".join(own.name for own in found if arm in own.unbeaten),
        ]
        for arm in group.arms
        if any(arm.final(own.cost.name) or arm.why_lacking(own.cost.name) for own in found)
    ]
    costs = [Column(f"{own.name}, {own.unit}", ",.0f") for own in found]
    columns = [Column("arm"), Column(quality, ".4f"), *costs, Column("unbeaten in")]
    return Table(name, title, columns, rows)


def _speed_table(arms: Sequence[Arm]) -> Table:
    rows: list[list[Any]] = []
    for length, batch in sorted({cell for arm in arms for cell in _speed_cells(arm)}):
        prefill, decode = (speed_metric(phase, length, batch) for phase in PHASES)
        for arm in arms:
            doubt = why_no_verdict([arm], Metric(prefill)) or ""
            if (seeds := len(arm.final(prefill))) or doubt:
                speeds = _mean(arm, prefill), _mean(arm, decode)
                rows.append([length, batch, arm.label, seeds, *speeds, doubt])
    columns = columns_from(
        "length:,", "batch:d", "arm", "seeds:d", "prefill:,.0f", "decode:,.0f", "note"
    )
    return Table("speeds", "Tokens a second, by length and batch", columns, rows)


def _cache_remarks(arms: Sequence[Arm]) -> Iterator[str]:
    caches = [
        (arm, cache)
        for arm in arms
        for run in arm.finished
        if (cache := run.evaluation(STATE).get("cache"))
    ]
    if dtypes := sorted({dtype for _, cache in caches for dtype in cache["dtypes"]}):
        yield f"Bytes are those that one sequence holds, in {' and '.join(dtypes)}."
    for arm, cache in caches:
        if not cache["linear"]:
            yield f"The cache of {arm.label} does not grow evenly, so its two sizes are only a fit."


def _draw(group: Group, found: Sequence[TradeOff]) -> Figure:
    across = min(3, len(found))
    down = -(-len(found) // across)
    figure = Figure(figsize=(13, 0.6 + 3.4 * down), layout="constrained")
    panels = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
    for axes, own in zip(panels, found, strict=False):
        _draw_trade_off(axes, group, own)
    for axes in panels[::across]:
        axes.set_ylabel(found[0].quality.name)
    for axes in panels[len(found) :]:
        axes.set_axis_off()
    arms = [arm for arm in group.arms if any(p.arm is arm for own in found for p in own.points)]
    handles = [Line2D([], [], **_mark(group.arms.index(arm))) for arm in arms]
    labels = [
        f"{arm.label} ({broken} diverged or failed)" if (broken := _broken_runs(arm)) else arm.label
        for arm in arms
    ]
    handles += [Line2D([], [], **RING), Line2D([], [], color="grey", linewidth=1)]
    labels += ["nothing beats it on both", "lowest to highest seed"]
    if len(panels) > len(found):
        panels[-1].legend(handles, labels, loc="center left", ncols=1 + len(labels) // 14)
    else:
        figure.legend(handles, labels, loc="outside right center")
    return figure


def _draw_trade_off(axes: Axes, group: Group, found: TradeOff) -> None:
    for arm, costs, qualities in found.points:
        mark, x, y = _mark(group.arms.index(arm)), fmean(costs), fmean(qualities)
        axes.plot([min(costs), max(costs)], [y, y], color=mark["color"], linewidth=1)
        axes.plot([x, x], [min(qualities), max(qualities)], color=mark["color"], linewidth=1)
        axes.plot(x, y, **mark)
        if arm in found.unbeaten:
            axes.plot(x, y, **RING)
    title = "Cache and state" if found.name == "total" else found.name.capitalize()
    axes.set_title(f"{title}\n(no marks: {found.obstacle})" if found.obstacle else title, size=11)
    axes.set_xlabel(f"{found.unit} ({found.cost.better} is better)")
    most = max(max(point.costs) for point in found.points) or 1
    axes.set_xlim(-0.07 * most, 1.07 * most)
    axes.margins(y=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _mark(number: int) -> dict[str, Any]:
    marker = MARKERS[number % len(MARKERS)]
    return {"color": style_of(number)["color"], "marker": marker, "linestyle": "none"}
