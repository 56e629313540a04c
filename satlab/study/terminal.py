"""A comparison as text for the terminal."""

import textwrap
from statistics import fmean

from tabulate import tabulate

from satlab.study.arms import Arm
from satlab.study.comparison import Group
from satlab.study.contrast import Contrast
from satlab.study.differences import model_differences, other_differences
from satlab.study.findings import Findings
from satlab.study.ladders.outlook import Outlook
from satlab.study.metric import BITS, LOSS, Metric
from satlab.study.report import outlook as ahead
from satlab.study.report.prose import absence, confound_lines, method, scaling_notes
from satlab.study.report.tables import Table, error_table, scaling_tables, seed_table, summary_table

WIDTH = 100


def render(findings: Findings) -> str:
    comparison, scaling = findings.main, findings.scaling
    errors = error_table(comparison)
    sections = [
        *map(_group, comparison.groups),
        "\n".join(map(absence, comparison.absent)),
        _several_metrics(findings),
        as_text(errors) if errors.rows else "",
        as_text(seed_table(comparison)),
        textwrap.fill(method(findings.contrasts), WIDTH),
    ]
    differences = []
    for row in comparison.rows:
        if found := model_differences(row.arm, row.baseline):
            differences.append(f"Model of {row.arm.label}: {', '.join(map(str, found))}.")
        if found := other_differences(row.arm, row.baseline):
            differences.append(f"Settings of {row.arm.label}: {', '.join(map(str, found))}.")
    sections.append("\n".join(differences))
    if comparison.rows:
        sections.append("\n  ".join(["Confounds", *confound_lines(findings.comparisons)]))
    sections += [f"{one.title}\n{as_text(one)}" for one in scaling_tables(scaling)]
    sections += outlook_sections(findings.outlook)
    sections.append(
        "\n".join(f"Note: {note}" for note in (*findings.notes, *scaling_notes(scaling)))
    )
    return "\n\n".join(filter(None, sections))


def outlook_sections(outlook: Outlook) -> list[str]:
    shown = [f"{one.title}\n{as_text(one)}" for one in ahead.tables(outlook) if one.rows]
    return [*shown, *(textwrap.fill(line, WIDTH) for line in ahead.sentences(outlook))]


def _several_metrics(findings: Findings) -> str:
    if len(findings.comparisons) == 1:
        return ""
    return as_text(summary_table([one.contrasts for one in findings.comparisons]))


def as_text(table: Table) -> str:
    align = ["right" if column.form else "left" for column in table.columns]
    return tabulate(table.cells(), table.headers, disable_numparse=True, colalign=align)


def _group(group: Group) -> str:
    shown = ["loss", "bits/byte"] if group.metric.name == LOSS else [group.metric.name]
    headers = ["arm", "params", "non-embedding", "FLOPs/token", "seeds", *shown]
    headers += ["difference", "interval", "seeds needed", "verdict"]
    rows = [[*_arm_cells(group.baseline, group), "", "", "", "baseline"]]
    rows += [[*_arm_cells(row.arm, group), *_verdict_cells(row.contrast)] for row in group.rows]
    arms = [group.baseline, *(row.arm for row in group.rows)]
    if any(arm.first.params_active != arm.first.params for arm in arms):
        headers.insert(2, "active")
        for cells, arm in zip(rows, arms, strict=True):
            cells.insert(2, f"{arm.first.params_active:,}")
    align = ("left", *["right"] * (len(headers) - 2), "left")
    table = tabulate(rows, headers, disable_numparse=True, colalign=align)
    baseline = f"{group.baseline.label}, which trained on {group.baseline.tokens:,} tokens"
    return f"Differences in {group.metric} are measured from {baseline}.\n{table}"


def _arm_cells(arm: Arm, group: Group) -> list[str]:
    values, metric = [group.values(arm)], group.metric
    if metric.name == LOSS:
        # Both count the same nats, so one ratio converts every loss of a run.
        losses, bits = metric.values(arm), Metric(BITS, metric.axis, metric.amount).values(arm)
        values.append({n: x * (values[0][n] / losses[n]) for n, x in bits.items() if n in losses})
    return [
        arm.label,
        f"{arm.first.params:,}",
        f"{arm.first.params_non_embedding:,}",
        f"{arm.first.counted_flops:,}",
        f"{len(values[0])}/{len(arm.statuses)}",
        *(f"{fmean(own.values()):.4f}" if own else "" for own in values),
    ]


def _verdict_cells(contrast: Contrast) -> list[str]:
    judgement, interval = contrast.judgement, contrast.interval
    return [
        f"{judgement.paired.mean:+.4f}" if judgement else "",
        f"[{interval[0]:+.4f}, {interval[1]:+.4f}]" if interval else "",
        contrast.seeds_needed,
        contrast.verdict,
    ]
