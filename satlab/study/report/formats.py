"""A table as CSV, LaTeX or Markdown. In each, a label stays text."""

import csv
import io
import re

from tabulate import tabulate

from satlab.study.report.tables import Table

LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # which a row's \\ would take
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
MINUS = re.compile(r"(?<![^ }])-(?=\d+\.\d)")


def as_csv(table: Table) -> str:
    """Numbers in full. Text that a spreadsheet would run as a formula gets an apostrophe."""
    text = io.StringIO()
    for row in (table.headers, *table.rows):
        csv.writer(text).writerow(
            f"'{one}" if isinstance(one, str) and one.startswith(tuple("=+-@\t\r")) else one
            for one in row
        )
    return text.getvalue()


def as_latex(table: Table) -> str:
    """The table in LaTeX, for the booktabs package."""

    def line(cells: list[str]) -> str:
        escaped = (
            "".join(LATEX.get(c, c if c.isprintable() else " ") for c in cell) for cell in cells
        )
        return " & ".join(MINUS.sub("$-$", cell) for cell in escaped) + r" \\"

    align = "".join("r" if column.form else "l" for column in table.columns)
    head = [rf"\begin{{tabular}}{{{align}}}", r"\toprule", line(table.headers), r"\midrule"]
    return "\n".join([*head, *map(line, table.cells()), r"\bottomrule", r"\end{tabular}", ""])


def as_markdown(table: Table) -> str:
    rows = [list(map(markdown_text, row)) for row in table.cells()]
    align = ["right" if column.form else "left" for column in table.columns]
    headers = list(map(markdown_text, table.headers))
    return tabulate(rows, headers, "pipe", disable_numparse=True, colalign=align)


def markdown_text(text: str) -> str:
    inline = re.sub(r"[\\`*_\[\]<>|#$&~]", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^(\d*)([-+.)])(?=\s)", r"\1\\\2", inline)  # which would begin a list
