"""Write the report: one page, and Markdown, JSON, tables and figures beside it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from satlab.files import write_bytes
from satlab.runs.evaluations import saved_findings
from satlab.study.comparison import Comparison
from satlab.study.contrast import Contrast
from satlab.study.findings import Findings
from satlab.study.histories import History
from satlab.study.ladders.outlook import Outlook
from satlab.study.report import figures, outlook, prose, tables
from satlab.study.report.methods import methods_paragraph
from satlab.study.report.outlook_figure import draw_outlook
from satlab.study.report.pages import Picture, save_data, save_figure, save_pages, save_tables

OWN_PARTS = (
    "curves-*", "forest.*", "scaling.*", "compute.*", "tuning.*", "rates.*", "settings.*",
    "summary.*", "errors.*", "trends.*", "forecasts.*", "forecast_differences.*", "scores.*",
    "outlook.*",
)  # fmt: skip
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
    by_name = save_tables(out, found, OWN_PARTS)
    pictures: dict[str, Any] = dict.fromkeys(("forest", "laws", "rates"))
    with figures.styled():
        pictures["curves"] = [
            save_figure(
                out,
                f"curves-{number}",
                figures.curves(group, histories),
                f"Against {group.baseline.label}",
            )
            for number, group in enumerate(comparison.groups, start=1)
        ]
        if comparison.rows:
            forest = figures.forest(comparison.contrasts)
            pictures["forest"] = save_figure(out, "forest", forest, "Forest plot")
        if "scaling" in by_name:
            pictures["laws"] = save_figure(out, "scaling", figures.scaling_laws(scaling), "Scaling")
        if "tuning" in by_name:
            rates = figures.tuning_curves(comparison.arms)
            pictures["rates"] = save_figure(out, "rates", rates, "Loss against learning rate")
        pictures["ahead"] = outlook_picture(out, findings.outlook)
        overview = figures.overview(comparison.groups[0], histories, f"Study: {study.name}")
        write_bytes(out / "loss_curves.png", figures.render(overview, "png"))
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
        "tables": by_name,
        "evaluations": dict(_evaluations(comparison, out)),
    }
    save_pages(out, TEMPLATE, words | pictures | shown)
    confounds = dict.fromkeys(
        (row.arm.label, row.baseline.label, *confound)
        for one in findings.comparisons
        for row in one.rows
        for confound in row.confounds
    )
    keys = ("arm", "baseline", "key", "detail")
    listed = [dict(zip(keys, confound, strict=True)) for confound in confounds]
    save_data(out, words | {"confounds": listed} | outlook.data(findings.outlook), by_name)


def outlook_picture(out: Path, found: Outlook) -> Picture | None:
    if not found.trends and not found.forecasts:
        return None
    return save_figure(out, "outlook", draw_outlook(found), "Trends and forecasts")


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
