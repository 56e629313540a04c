"""Write the report: one page, and Markdown, JSON, tables and figures beside it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from satlab.runs.evaluations import saved_findings
from satlab.study.comparison import Comparison
from satlab.study.contrast import Contrast
from satlab.study.findings import Findings
from satlab.study.histories import History
from satlab.study.ladders.outlook import Outlook
from satlab.study.report import figures, outlook, prose, tables
from satlab.study.report.methods import methods_paragraph
from satlab.study.report.outlook_figure import draw_outlook
from satlab.study.report.pages import OVERVIEW, Picture, ReportDraft

TEMPLATE = Path(__file__).with_name("report")


def write_report(study: Path, out: Path, findings: Findings, command: str) -> None:
    comparison, scaling = findings.main, findings.scaling
    histories = {arm: list(map(History.of, arm.runs)) for arm in comparison.arms}
    found = [
        tables.verdict_table(findings.contrasts),
        tables.summary_table([one.contrasts for one in findings.comparisons]),
        tables.error_table(comparison),
        tables.seed_table(comparison),
        tables.matching_table(comparison),
        tables.difference_table(comparison),
        tables.tuning_table(comparison),
        tables.cost_table(comparison, histories),
        *tables.scaling_tables(scaling),
        *outlook.tables(findings.outlook),
    ]
    draft = ReportDraft(found)
    pictures: dict[str, Any] = dict.fromkeys(("forest", "laws", "rates"))
    with figures.styled():
        pictures["curves"] = [
            draft.add_figure(
                f"curves-{number}",
                figures.curves(group, histories),
                f"Against {group.baseline.label}",
            )
            for number, group in enumerate(comparison.groups, start=1)
        ]
        if comparison.rows:
            forest = figures.forest(comparison.contrasts)
            pictures["forest"] = draft.add_figure("forest", forest, "Forest plot")
        if "scaling" in draft.tables:
            pictures["laws"] = draft.add_figure("scaling", figures.scaling_laws(scaling), "Scaling")
        if "tuning" in draft.tables:
            rates = figures.tuning_curves(comparison.arms)
            pictures["rates"] = draft.add_figure("rates", rates, "Loss against learning rate")
        pictures["ahead"] = outlook_picture(draft, findings.outlook)
        overview = figures.overview(comparison.groups[0], histories, f"Study: {study.name}")
        draft.files[OVERVIEW] = figures.render(overview, "png")
    absent = [
        {"text": prose.absence(one), "outcome": "absent", "claim": one.claim}
        for one in comparison.absent
    ]
    words: dict[str, Any] = {
        "study": study.name,
        "claims": list(dict.fromkeys(sweep.claim for sweep in comparison.sweeps if sweep.claim)),
        "verdicts": [*map(verdict_in_words, findings.contrasts), *absent],
        "outlook": outlook.sentences(findings.outlook),
        "method": prose.method(findings.contrasts),
        "methods": methods_paragraph(findings),
        "notes": [*findings.notes, *prose.scaling_notes(scaling)],
        "commands": [*prose.commands(comparison), command],
    }
    shown = {
        "confounds": prose.confound_lines(findings.comparisons),
        "evaluations": dict(_evaluations(comparison, out)),
    }
    draft.add_pages(TEMPLATE, words | pictures | shown)
    confounds = dict.fromkeys(
        (row.arm.label, row.baseline.label, *confound)
        for one in findings.comparisons
        for row in one.rows
        for confound in row.confounds
    )
    keys = ("arm", "baseline", "key", "detail")
    listed = [dict(zip(keys, confound, strict=True)) for confound in confounds]
    draft.save(out, words | {"confounds": listed} | outlook.data(findings.outlook))


def outlook_picture(draft: ReportDraft, found: Outlook) -> Picture | None:
    if not found.trends and not found.forecasts:
        return None
    return draft.add_figure("outlook", draw_outlook(found), "Trends and forecasts")


def verdict_in_words(contrast: Contrast) -> dict[str, str | None]:
    return {"text": prose.sentence(contrast), "outcome": contrast.outcome, "claim": contrast.claim}


def _evaluations(comparison: Comparison, out: Path) -> Iterator[tuple[str, list[Picture]]]:
    """The figures of each arm's first seed that has any for its newest step."""
    for arm in comparison.arms:
        for run in arm.runs:
            paths = [
                run.folder.eval / f"{name}.png"
                for name in saved_findings(run.folder, run.record.step)
            ]
            if present := [path for path in paths if path.exists()]:
                links = (os.path.relpath(path, out) for path in present)
                yield (
                    f"{arm.label}, seed {run.record.seed}",
                    [
                        Picture(path.stem, link, "png", path.read_bytes())
                        for path, link in zip(present, links, strict=True)
                    ],
                )
                break
