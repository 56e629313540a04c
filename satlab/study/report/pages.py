"""What any report is made of: pages from templates, and tables and figures in files beside them."""

import base64
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure

from satlab.files import write_bytes, write_json, write_text
from satlab.study.report import figures
from satlab.study.report.formats import as_csv, as_latex, as_markdown, markdown_text
from satlab.study.report.tables import Table

REPORT_FORMAT = 1
PARTS = "report"  # the folder of tables and figures


class Picture(NamedTuple):
    title: str
    link: str  # from the study's folder
    kind: str
    content: bytes

    @property
    def address(self) -> str:
        return f"data:image/{self.kind};base64,{base64.b64encode(self.content).decode()}"


def save_tables(study: Path, tables: Iterable[Table], stale: Iterable[str]) -> dict[str, Table]:
    """Save and return the tables that have rows. `stale` matches an earlier report's files."""
    folder, by_name = study / PARTS, {table.name: table for table in tables if table.rows}
    folder.mkdir(parents=True, exist_ok=True)
    for path in (path for pattern in stale for path in folder.glob(pattern)):
        path.unlink()
    for name, table in by_name.items():
        write_text(folder / f"{name}.csv", as_csv(table))
        write_text(folder / f"{name}.tex", as_latex(table))
    return by_name


def save_figure(study: Path, name: str, figure: Figure, title: str) -> Picture:
    content = {form: figures.render(figure, form) for form in ("svg", "pdf")}
    for form, own in content.items():
        write_bytes(study / PARTS / f"{name}.{form}", own)
    return Picture(title, f"{PARTS}/{name}.svg", "svg+xml", content["svg"])


def save_pages(study: Path, template: Path, content: dict[str, Any]) -> None:
    """`template` is the path of an HTML and a Markdown template, without their endings."""
    for form in ("html", "md"):
        environment = Environment(
            loader=FileSystemLoader([template.parent, Path(__file__).parent]),
            autoescape=form == "html",
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {"text": markdown_text, "table": as_markdown}
        page = environment.get_template(f"{template.name}.{form}.jinja").render(content)
        write_text(study / f"report.{form}", page)


def save_data(study: Path, words: dict[str, Any], tables: Mapping[str, Table]) -> None:
    records = {
        name: [dict(zip(table.headers, row, strict=True)) for row in table.rows]
        for name, table in tables.items()
    }
    write_json(study / "report.json", {"format": REPORT_FORMAT} | words | {"tables": records})
