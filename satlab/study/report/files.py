"""Write the report: one page, and Markdown, JSON, tables and figures beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from satlab.files import write_bytes
from satlab.runs.evaluations import saved_findings
from satlab.study.comparison import Comparison
from satlab.study.histories import History
from satlab.study.report import figures, prose, tables
from satlab.study.report.pages import Picture, save_data, save_figure, save_pages, save_tables
from satlab.study.scaling import Scaling

OWN_PARTS = ("curves-*", "forest.*", "scaling.*", "compute.*", "tuning.*", "settings.*")


def write_report(study: Path, comparison: Comparison, scaling: Scaling, command: str) -> None:
    histories = {arm: list(map(History.of, arm.runs)) for arm in comparison.arms}
    found = [
        tables.verdict_table(comparison),
        tables.seed_table(comparison),
        tables.matching_table(comparison),
        tables.difference_table(comparison),
        tables.tuning_table(comparison),
        tables.cost_table(comparison, histories),
        *tables.scaling_tables(scaling),
    ]
    by_name = save_tables(study, found, OWN_PARTS)
    with figures.styled():
        pictures = {
            "curves": [
                save_figure(
                    study,
                    f"curves-{number}",
                    figures.curves(group, histories),
                    f"Against {group.baseline.label}",
                )
                for number, group in enumerate(comparison.groups, start=1)
            ],
            "forest": save_figure(study, "forest", figures.forest(comparison.rows), "Forest plot")
            if comparison.rows
            else None,
            "laws": save_figure(study, "scaling", figures.scaling_laws(scaling), "Scaling")
            if "scaling" in by_name
            else None,
        }
        overview = figures.overview(comparison.groups[0], histories, f"Study: {study.name}")
        write_bytes(study / "loss_curves.png", figures.render(overview, "png"))
    words: dict[str, Any] = {
        "study": study.name,
        "claims": list(dict.fromkeys(sweep.claim for sweep in comparison.sweeps if sweep.claim)),
        "verdicts": [
            {"text": prose.sentence(row), "outcome": row.outcome, "claim": row.claim}
            for row in comparison.rows
        ]
        + [
            {"text": prose.absence(one), "outcome": "absent", "claim": one.claim}
            for one in comparison.absent
        ],
        "method": " ".join(prose.method(comparison).split()),
        "notes": [*comparison.notes, *prose.scaling_notes(scaling)],
        "commands": [*prose.commands(comparison), command],
    }
    content = (
        words
        | pictures
        | {
            "confounds": prose.confound_lines(comparison),
            "tables": by_name,
            "evaluations": dict(_evaluations(comparison)),
        }
    )
    save_pages(study, Path(__file__).with_name("report"), content)
    confounds = [
        {"arm": row.arm.label, "baseline": row.baseline.label, **one._asdict()}
        for row in comparison.rows
        for one in row.confounds
    ]
    save_data(study, words | {"confounds": confounds}, by_name)


def _evaluations(comparison: Comparison) -> Iterator[tuple[str, list[Picture]]]:
    """The figures of each arm's first seed that has any for its newest step."""
    for arm in comparison.arms:
        for run in arm.runs:
            paths = [
                run.folder.eval / f"{name}.png"
                for name in saved_findings(run.folder, run.record.step)
            ]
            if present := [path for path in paths if path.exists()]:
                links = (f"{run.folder.path.name}/eval/{path.name}" for path in present)
                yield (
                    f"{arm.label}, seed {run.record.seed}",
                    [
                        Picture(path.stem, link, "png", path.read_bytes())
                        for path, link in zip(present, links, strict=True)
                    ],
                )
                break
