"""The findings as text for the terminal."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from tabulate import tabulate

from satlab.study.confounds import model_differences, other_differences
from satlab.study.interpolation import read_values
from satlab.study.report import larger_runs
from satlab.study.report.findings import Findings
from satlab.study.report.formats import Table, as_text, as_titled_text
from satlab.study.report.prose import absence, confound_lines, method
from satlab.study.report.tables import (
    error_table,
    scaling_tables,
    seed_table,
    summary_table,
    verdict_table,
)
from satlab.study.report.tuning import across_rates, tuned_value_table
from satlab.study.results import BITS, LOSS, Arm
from satlab.study.verdicts import Comparison, Group, Verdict

WIDTH = 100


def render(findings: Findings) -> str:
    """Lay out the findings. Recorded arms have far more to show than an outside table's."""
    comparison, extrapolation = findings.main, findings.extrapolation
    seeds = _text(seed_table(comparison))
    tests = textwrap.fill(method(findings.verdicts), WIDTH)
    scale_tables = [*scaling_tables(findings.scaling), *larger_runs.tables(extrapolation)]
    with_scale = [
        *(as_titled_text(table) for table in scale_tables if table.rows),
        *(textwrap.fill(line, WIDTH) for line in larger_runs.sentences(extrapolation)),
    ]
    notes = [f"Note: {note}" for note in findings.notes]
    if findings.results.is_recorded:
        sections = [
            *map(_group, comparison.groups),
            "\n".join(map(absence, comparison.pairing.absent)),
            _text(summary_table(findings.comparisons)) if len(findings.comparisons) > 1 else "",
            _text(error_table(comparison)),
            seeds,
            _text(tuned_value_table(comparison)),
            "\n".join(textwrap.fill(line, WIDTH) for line in across_rates(comparison)),
            tests,
            "\n".join(_differences(comparison)),
            "\n  ".join(["Confounds", *confound_lines(findings)]) if comparison.verdicts else "",
            *with_scale,
            "\n".join(notes),
            f"To settle it:\n  {findings.settlement.command}" if findings.settlement else "",
        ]
    else:
        sections = [_text(verdict_table(findings.verdicts)), seeds, *with_scale, tests]
        sections += [textwrap.fill(note, WIDTH) for note in notes]
    return "\n\n".join(filter(None, sections))


def _text(table: Table) -> str:
    return as_text(table) if table.rows else ""


def _differences(comparison: Comparison) -> Iterator[str]:
    for verdict in comparison.verdicts:
        for title, find in (("Model", model_differences), ("Settings", other_differences)):
            if found := find(verdict.arm, verdict.baseline):
                yield f"{title} of {verdict.arm.label}: {', '.join(map(str, found))}."


def _group(group: Group) -> str:
    shown = ["loss", "bits/byte"] if group.metric.name == LOSS else [group.metric.name]
    headers = ["arm", "params", "non-embedding", "FLOPs/token", "seeds", *shown]
    headers += ["difference", "interval", "seeds needed", "verdict"]
    rows = [[*_arm_cells(group.baseline, group), "", "", "", "baseline"]]
    rows += [
        [*_arm_cells(verdict.arm, group), *_verdict_cells(verdict)] for verdict in group.verdicts
    ]
    arms = group.arms
    if any(arm.record.params_active != arm.record.params for arm in arms):
        headers.insert(2, "active")
        for cells, arm in zip(rows, arms, strict=True):
            cells.insert(2, f"{arm.record.params_active:,}")
    align = ("left", *["right"] * (len(headers) - 2), "left")
    table = tabulate(rows, headers, disable_numparse=True, colalign=align)
    baseline = f"{group.baseline.label}, which trained on {group.baseline.tokens:,} tokens"
    return f"Differences in {group.metric} are measured from {baseline}.\n{table}"


def _arm_cells(arm: Arm, group: Group) -> list[str]:
    values, metric = [group.values(arm)], group.metric
    if metric.name == LOSS:
        # Both count the same nats, so one ratio converts every loss of a run.
        losses, bits = read_values(metric, arm), read_values(replace(metric, name=BITS), arm)
        values.append({n: x * (values[0][n] / losses[n]) for n, x in bits.items() if n in losses})
    return [
        arm.label,
        f"{arm.record.params:,}",
        f"{arm.record.params_non_embedding:,}",
        f"{arm.record.counted_flops:,}",
        f"{len(values[0])}/{len(arm.statuses)}",
        *(f"{fmean(own.values()):.4f}" if own else "" for own in values),
    ]


def _verdict_cells(verdict: Verdict) -> list[str]:
    judgement, interval = verdict.judgement, verdict.interval
    return [
        f"{judgement.paired.mean:+.4f}" if judgement else "",
        f"[{interval[0]:+.4f}, {interval[1]:+.4f}]" if interval else "",
        verdict.seeds_needed,
        str(verdict),
    ]
