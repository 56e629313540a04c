"""The findings as text for the terminal."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from statistics import fmean

from satlab.study.differences import model_differences, other_differences
from satlab.study.factorial import Effect
from satlab.study.interpolation import read_values
from satlab.study.report import card, larger_runs
from satlab.study.report.effects import effect_table, effects_method
from satlab.study.report.files import further_sections
from satlab.study.report.findings import Findings
from satlab.study.report.formats import Column, Table, as_text, as_titled_text, fits
from satlab.study.report.prose import absence, confound_lines, method
from satlab.study.report.sections import Section
from satlab.study.report.tables import (
    error_table,
    scaling_tables,
    seed_table,
    speed_up_table,
    verdict_table,
)
from satlab.study.report.tasks import MEANING, task_seed_table, task_sentence, task_table
from satlab.study.report.tuning import across_rates, tuned_value_table
from satlab.study.results import BITS, LOSS, Arm
from satlab.study.verdicts import Comparison, Group, Verdict

WIDTH = 100
COUNTS = ("params", "params_active", "params_non_embedding", "counted_flops")


def render(findings: Findings) -> str:
    """Lay out the findings. Recorded arms have far more to show than an outside table's."""
    comparison, extrapolation = findings.main, findings.extrapolation
    seeds = _text(seed_table(comparison))
    tests = _paragraph(method(findings.comparisons))
    scale_tables = [*scaling_tables(findings.scaling), *larger_runs.tables(extrapolation)]
    with_scale = [
        *(as_titled_text(table) for table in scale_tables if table.rows),
        *map(_paragraph, larger_runs.sentences(extrapolation)),
    ]
    notes = [f"Note: {note}" for note in findings.notes]
    confounds = (f"  {line}" for line in confound_lines(findings))
    if findings.cards:  # The report has the rest.
        sections = [
            *map(as_titled_text, card.card_tables(findings.cards)),
            _paragraph(card.MEANING),
            _by_metric(findings) if len(findings.comparisons) > 1 else "",
            _lines(map(absence, comparison.pairing.absent)),
            _lines(["Confounds", *confounds]),
            _lines(notes),
        ]
    elif findings.results.is_recorded:
        on_tasks = [group for group in comparison.groups if group.is_on_task]
        speed_ups = speed_up_table(comparison, findings.scaling)
        sections = [
            *(_task(group) if group.is_on_task else _group(group) for group in comparison.groups),
            _paragraph(MEANING) if on_tasks else "",
            _lines(map(absence, comparison.pairing.absent)),
            _by_metric(findings) if len(findings.comparisons) > 1 else "",
            _effects(findings.effects) if findings.effects else "",
            _paragraph(effects_method(findings.effects)),
            as_titled_text(speed_ups) if any(any(row[2:4]) for row in speed_ups.rows) else "",
            _text(error_table(comparison)),
            seeds,
            _text(task_seed_table(on_tasks)),
            _text(tuned_value_table(comparison)),
            "\n".join(map(_paragraph, across_rates(comparison))),
            tests,
            _lines(_differences(comparison)),
            _lines(["Confounds", *confounds]) if comparison.verdicts else "",
            *with_scale,
            *map(_section, further_sections(comparison)),
            _lines(notes),
            f"To settle it:\n  {findings.settlement.command}" if findings.settlement else "",
        ]
    else:
        sections = [_by_metric(findings), seeds, *with_scale, tests, *map(_paragraph, notes)]
    return "\n\n".join(filter(None, sections))


def _paragraph(text: str) -> str:
    return textwrap.fill(text, min(WIDTH, shutil.get_terminal_size((WIDTH, 0)).columns))


def _lines(lines: Iterable[str]) -> str:
    """A line stays whole in a pipe, so that it can be searched for."""
    width = shutil.get_terminal_size((sys.maxsize, 0)).columns
    return "\n".join(textwrap.fill(line, width, subsequent_indent="    ") for line in lines)


def _by_metric(findings: Findings) -> str:
    """A row for each arm and metric. The report has the levels and margins too."""
    table = verdict_table(findings.verdicts)
    for spare in ({"level", "p (Holm)", "margin"}, {"baseline", "seeds needed"}):
        is_needed = "baseline" in spare and len(findings.main.groups) > 1
        if not fits(table) and not is_needed:
            table = table.without(spare)
    return _text(table)


def _section(section: Section) -> str:
    tables = [as_titled_text(table) for table in section.tables[:1] if table.rows]
    return "\n".join([*tables, _paragraph(" ".join(section.remarks))])


def _effects(effects: Sequence[Effect]) -> str:
    table = effect_table(effects)
    if len({effect.metric for effect in effects}) == 1:
        table = replace(table.without({"metric"}), title=f"{table.title} in {effects[0].metric}")
    return as_titled_text(table if fits(table) else table.without({"seeds", "level"}))


def _text(table: Table) -> str:
    return as_text(table) if table.rows else ""


def _differences(comparison: Comparison) -> Iterator[str]:
    for verdict in comparison.verdicts:
        for title, find in (("Model", model_differences), ("Settings", other_differences)):
            if found := find(verdict.arm, verdict.baseline):
                yield f"{title} of {verdict.arm.label}: {', '.join(map(str, found))}."


def _task(group: Group) -> str:
    table = as_text(task_table([group]).without({"task"}))
    sentences = (task_sentence(verdict) for verdict in group.verdicts if verdict.judgement)
    return (
        _lines([f"Task: {group.baseline.task}"])
        + "\n"
        + "\n".join([table, *map(_paragraph, sentences)])
    )


def _group(group: Group) -> str:
    """What the terminal has no room for goes into a second table, and the verdicts stay."""
    name = group.metric.name
    means = {LOSS: ["loss", "bits/byte"], BITS: ["bits/byte"]}.get(name, [name])
    counts = ["params", "active", "non-embedding", "FLOPs/token"]
    numbers = [*counts, "seeds", *means, "difference", "interval", "seeds needed"]
    columns = [Column("arm"), *(Column(header, ",") for header in numbers), Column("verdict")]
    rows = [[*_arm_cells(group.baseline, group), "", "", "", "baseline"]]
    rows += [[*_arm_cells(v.arm, group), *_verdict_cells(v)] for v in group.verdicts]
    whole = Table("verdicts", "", columns, rows)
    if all(arm.record.params_active == arm.record.params for arm in group.arms):
        whole = whole.without({"active"})
    if not any(verdict.seeds_needed for verdict in group.verdicts):
        whole = whole.without({"seeds needed"})
    first = whole
    for spare in (counts, ["seeds needed", *means[1:]], means):
        if not fits(first):
            first = first.without(spare)
    tables = [first] if first is whole else [first, whole.without(first.headers[1:])]
    baseline = f"{group.baseline.label}, which trained on {group.baseline.tokens:,} tokens"
    title = _lines([f"Differences in {group.metric} are measured from {baseline}."])
    return f"{title}\n" + "\n\n".join(map(as_text, tables))


def _arm_cells(arm: Arm, group: Group) -> list[str | int]:
    values, metric = [group.values(arm)], group.metric
    if metric.name == LOSS:
        # Both count the same nats, so one ratio converts every loss of a run.
        losses, bits = read_values(metric, arm), read_values(replace(metric, name=BITS), arm)
        values.append({n: x * (values[0][n] / losses[n]) for n, x in bits.items() if n in losses})
    return [
        arm.label,
        *attrgetter(*COUNTS)(arm.record),
        f"{len(values[0])}/{len(arm.statuses)}",
        *(format(fmean(own.values()), metric.form) if own else "" for own in values),
    ]


def _verdict_cells(verdict: Verdict) -> list[str]:
    judgement, interval = verdict.judgement, verdict.interval
    form = f"+{verdict.metric.form}"
    return [
        format(judgement.paired.mean, form) if judgement else "",
        f"[{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "",
        verdict.seeds_needed,
        str(verdict),
    ]
