"""The report's section on the loss and the recall probes by length."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from satlab.runs.evaluations import length_metric
from satlab.study.differences import same_validation
from satlab.study.obstacles import why_no_verdict
from satlab.study.report.figures import draw_band, style_of
from satlab.study.report.formats import Column, Table
from satlab.study.report.sections import Drawing, Section
from satlab.study.results import Arm, Metric
from satlab.study.verdicts import Comparison, Group

PANELS = {
    "loss": ("Loss on the same targets", "nats per token"),
    "copying": ("Copying", "accuracy (dotted: chance)"),
    "lookup": ("Key-value lookup", "accuracy (dotted: chance)"),
}
METHOD = (
    "Every length scores the same target tokens. The figures are means over the seeds, and "
    "metric={example} gives a verdict."
)


def length_section(comparison: Comparison) -> Section | None:
    arms = comparison.results.arms
    if not comparison.results.is_recorded or not (lengths := _lengths(arms)):
        return None
    tables = [_table(arms, lengths, name) for name in PANELS]
    drawings = [
        Drawing(f"lengths-{number}", "By length", partial(_draw, group))
        for number, group in enumerate(comparison.groups, start=1)
        if _lengths(group.arms)
    ]
    remarks = [METHOD.format(example=length_metric(lengths[-1], "loss"))]
    remarks += (remark for group in comparison.groups for remark in _remarks(group, lengths))
    return Section(tables, list(dict.fromkeys(remarks)), drawings)


def _lengths(arms: Sequence[Arm]) -> list[int]:
    names = (name for arm in arms for row in arm.rows for name in row.metrics)
    matches = (re.fullmatch(length_metric(r"(\d+)", r"\w+"), name) for name in names)
    return sorted({int(match[1]) for match in matches if match})


def _table(arms: Sequence[Arm], lengths: Sequence[int], name: str) -> Table:
    rows: list[list[Any]] = []
    for arm in arms:
        found = [arm.final(length_metric(length, name)) for length in lengths]
        cells = [
            _cell(arm, length_metric(length, name), max(map(len, found))) for length in lengths
        ]
        if any(cell is not None for cell in cells):
            rows.append([arm.label, arm.record.definition["seq_len"], max(map(len, found)), *cells])
    columns = [Column("arm"), Column("trained at", ","), Column("seeds", "d")]
    columns += [Column(f"{length:,}", ".4f") for length in lengths]
    title = f"{'Loss' if name == 'loss' else PANELS[name][0]} by length"
    return Table(f"{name}_by_length", title, columns, rows if any(row[2] for row in rows) else [])


def _cell(arm: Arm, metric: str, seeds: int) -> float | str | None:
    """A mean that leaves out a seed must not pass for one of the same seeds as its neighbours."""
    if not (values := arm.final(metric).values()):
        return "cannot" if arm.why_lacking(metric) else None
    return fmean(values) if len(values) == seeds else f"{fmean(values):.4f} on {len(values)}"


def _remarks(group: Group, lengths: Sequence[int]) -> Iterator[str]:
    measured = [arm for arm in group.arms if _lengths([arm])]
    for arm in group.arms:
        reasons = (arm.why_lacking(length_metric(length, "loss")) for length in lengths)
        if reason := next(filter(None, reasons), None):
            yield f"{arm.label} {reason}."
    for arm in measured:
        if not same_validation(arm, measured[0])[0]:
            yield f"{arm.label} is scored on other tokens than {measured[0].label}."
        if arm.record.definition.get("mask_documents"):
            last = [row for row in _results(arm) if "context" in row][-1:]
            yield from (
                f"A context begins with its document, so at {row['length']:,} the targets of "
                f"{arm.label} see only {row['context']:,.0f} tokens on average."
                for row in last
            )
    if measured:
        shortest = Metric(length_metric(_lengths(measured)[0], "loss"))
        if obstacle := why_no_verdict(measured, shortest):
            yield f"The arms' losses by length cannot be compared, since {obstacle}."


def _results(arm: Arm) -> list[dict[str, Any]]:
    """What `eval` has saved for each length, of the arm's first run that has it."""
    return next(
        (run.findings["length"]["results"] for run in arm.finished if "length" in run.findings), []
    )


def _draw(group: Group) -> Figure:
    figure, lengths = Figure(figsize=(13, 4.2), layout="constrained"), _lengths(group.arms)
    for axes, (name, (title, unit)) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
        for number, arm in enumerate(group.arms):
            found = {n: own for n in lengths if (own := arm.final(length_metric(n, name)))}
            if found and (seeds := set.intersection(*map(set, found.values()))):
                by_seed = [[own[seed] for own in found.values()] for seed in seeds]
                draw_band(axes, list(found), by_seed, number)
                axes.lines[-1].set(marker="o", markersize=4)
        cells = (row.get(name) for arm in group.arms for row in _results(arm))
        for chance in {cell["chance"] for cell in cells if isinstance(cell, dict)}:
            axes.axhline(chance, color="black", linestyle=":", linewidth=1)
        axes.set(title=title, xlabel="tokens in the window", ylabel=unit)
        axes.set_xscale("log", base=2)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.minorticks_off()
        if name != "loss":
            axes.set_ylim(-0.02, 1.02)
    labels, arms = [], [arm for arm in group.arms if _lengths([arm])]
    for arm in arms:
        reason = arm.why_lacking(length_metric(lengths[-1], "loss"))
        reach = max(_lengths([arm]), default=0)
        labels.append(
            f"{arm.label} (only up to {reach:,})"
            if reason and 0 < reach < lengths[-1]
            else arm.label
        )
    handles = [Line2D([], [], **style_of(group.arms.index(arm))) for arm in arms]
    figure.legend(handles, labels, loc="outside right center", title="bands: all seeds")
    return figure
