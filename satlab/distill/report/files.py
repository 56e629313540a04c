"""Write a distillation's report, and give its main tables for the terminal."""

from pathlib import Path

from satlab.distill.report.results import load_results
from satlab.distill.report.sections import Section, language_section, translation_section
from satlab.distill.tuning import is_at_edge
from satlab.runs.sweeps import read_sweeps
from satlab.study.report.figures import styled
from satlab.study.report.formats import as_titled_text
from satlab.study.report.pages import ReportDraft
from satlab.study.report.prose import claims

TEMPLATE = Path(__file__).with_name("distillation")
ONLY_IN_FILES = ("low", "high", "claimed")


def report_distillation(study: Path) -> str:
    sweeps = read_sweeps(study)
    groups, notes = load_results(study, sweeps)
    for role in (role for sweep in sweeps for role in sweep.roles):
        if role.held_back:
            notes.append(f"{role.label} has no run: {role.held_back}.")
        if role.tuning and is_at_edge(role.tuning):
            notes.append(f"The best learning rate of {role.label} lay at the edge of its search.")
    sections: list[Section] = []
    with styled():
        for group in groups:
            if test := group[0].score.test:
                sections.append(translation_section(group, test, len(sections) + 1))
            elif group[0].score.losses:
                sections.append(language_section(group, len(sections) + 1))
            else:
                labels = ", ".join(dict.fromkeys(result.label for result in group))
                notes.append(f"Not shown, since their teacher is gone or trained anew: {labels}.")
        draft = ReportDraft(table for section in sections for table in section.tables)
        shown = [
            {
                "tables": [table.name for table in section.tables],
                "lines": section.lines,
                "pictures": [
                    draft.add_figure(name, figure, section.tables[0].title)
                    for name, figure in section.figures.items()
                ],
            }
            for section in sections
        ]
    words = {
        "study": study.name,
        "claims": claims(sweeps),
        "notes": list(dict.fromkeys(notes)),
        "commands": list(dict.fromkeys(sweep.command for sweep in sweeps)),
    }
    methods = {section.tables[0].name: section.lines for section in sections}
    draft.save(study, TEMPLATE, words, {"sections": shown}, {"methods": methods})
    parts = [
        "\n".join([as_titled_text(section.tables[0].without(ONLY_IN_FILES)), "", *section.lines])
        for section in sections
    ]
    ending = [*(f"Note: {note}" for note in words["notes"]), f"Report: {study / 'report.html'}"]
    return "\n\n".join([*parts, "\n".join(ending)])
