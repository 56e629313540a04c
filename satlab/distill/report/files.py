"""Write a distillation's report, and give its main tables for the terminal."""

from pathlib import Path

from tabulate import tabulate

from satlab.distill.report.results import load_results
from satlab.distill.report.sections import Section, language_section, translation_section
from satlab.runs.sweeps import read_sweeps
from satlab.study.report.figures import styled
from satlab.study.report.pages import ReportDraft
from satlab.study.report.tables import Table

ONLY_IN_FILES = ("low", "high", "claimed")


def report_distillation(study: Path) -> str:
    sweeps = read_sweeps(study)
    groups, notes = load_results(study, sweeps)
    for role in (role for sweep in sweeps for role in sweep.roles):
        if role.held_back:
            notes.append(f"{role.label} has no run: {role.held_back}.")
        if role.tuning and role.tuning.is_at_edge:
            notes.append(f"The best learning rate of {role.label} lay at the edge of its search.")
    sections: list[Section] = []
    with styled():
        for group in groups:
            if test := group[0].score.test:
                sections.append(translation_section(group, test, len(sections) + 1))
            elif group[0].score.losses:
                sections.append(language_section(group, len(sections) + 1))
            else:
                labels = ", ".join(dict.fromkeys(one.label for one in group))
                notes.append(f"Not shown, since their teacher is gone or trained anew: {labels}.")
        draft = ReportDraft(table for section in sections for table in section.tables)
        shown = [
            {
                "tables": [table.name for table in one.tables],
                "lines": one.lines,
                "pictures": [
                    draft.add_figure(name, figure, one.tables[0].title)
                    for name, figure in one.figures.items()
                ],
            }
            for one in sections
        ]
    words = {
        "study": study.name,
        "claims": list(dict.fromkeys(sweep.claim for sweep in sweeps if sweep.claim)),
        "notes": list(dict.fromkeys(notes)),
        "commands": list(dict.fromkeys(sweep.command for sweep in sweeps)),
    }
    draft.add_pages(Path(__file__).with_name("distillation"), words | {"sections": shown})
    methods = {one.tables[0].name: one.lines for one in sections}
    draft.save(study, words | {"methods": methods})
    parts = ["\n".join([_for_terminal(one.tables[0]), "", *one.lines]) for one in sections]
    ending = [*(f"Note: {note}" for note in words["notes"]), f"Report: {study / 'report.html'}"]
    return "\n\n".join([*parts, "\n".join(ending)])


def _for_terminal(table: Table) -> str:
    kept = [n for n, header in enumerate(table.headers) if header not in ONLY_IN_FILES]
    rows = [[row[n] for n in kept] for row in table.cells()]
    align = ["right" if table.columns[n].form else "left" for n in kept]
    body = tabulate(rows, [table.headers[n] for n in kept], disable_numparse=True, colalign=align)
    return f"{table.title}\n{body}"
