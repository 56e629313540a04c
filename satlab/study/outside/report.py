"""`satlab compare table=FILE.csv`"""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from satlab.log import log
from satlab.study.ladders.outlook import Wanted, look_ahead
from satlab.study.ladders.stored import store_forecasts
from satlab.study.metric import Metric
from satlab.study.outside.reading import read_table
from satlab.study.outside.results import Results, contrasts_of, pairs_against
from satlab.study.outside.scales import TableLadders, ladders_of, scales_of
from satlab.study.report import figures, outlook, prose
from satlab.study.report.files import TEMPLATE, outlook_picture, verdict_in_words
from satlab.study.report.pages import ReportDraft
from satlab.study.report.tables import Column, Table, summary_table, verdict_table
from satlab.study.terminal import WIDTH, as_text, outlook_sections

UNCHECKED = (
    "satlab has only the table, so it could not check for confounds: whether the arms had the same "
    "size, budget, data, validation text and tuning, whether equal seeds saw equal batches, and "
    "whether any run was left out."
)
UNPLANNED = (
    "The verdicts hold only if the number of seeds was fixed beforehand. If seeds were added until "
    "a verdict appeared, give the most that was allowed, as seeds.max=N."
)


def report_table(
    path: Path,
    out: Path,
    metrics: Sequence[Metric],
    primary: str | None,
    baseline: str | None,
    margin: float | None,
    max_seeds: int | None,
    wanted: Wanted,
    command: str,
) -> str:
    """Returns the verdicts as text, which is also logged."""
    first, *others = ordered = sorted(metrics, key=lambda metric: metric.name != primary)
    rows = read_table(path, [metric.name for metric in ordered])
    pairs = pairs_against(dict.fromkeys(arm for arm, _ in rows.runs), baseline)
    ladders = TableLadders(None, pairs, {}, [], [])
    if scales := scales_of(rows, str(path)):
        ladders = ladders_of(rows, scales, first.name, pairs, has_plan=bool(max_seeds))
        pairs = ladders.compared
    results = {one.name: rows.results(one.name, str(path), ladders.labels) for one in ordered}
    main = {metric: results[metric.name] for metric in ([first] if primary else ordered)}
    by_metric = contrasts_of(main, pairs, {first: margin}, max_seeds)
    if primary and others:
        secondary = {metric: results[metric.name] for metric in others}
        by_metric += contrasts_of(secondary, pairs, {}, max_seeds, ["secondary"])
    contrasts = [contrast for own in by_metric for contrast in own]
    ahead = look_ahead(ladders.series, ladders.pairs, first, margin, wanted, out)
    notes = [*([] if max_seeds else [UNPLANNED]), *ladders.notes, *ahead.notes]
    for metric in (metric for metric in ordered if not metric.better):
        notes.append(
            f"To say which direction of {metric.name} is better, add better=lower or higher."
        )
    verdicts, seeds = verdict_table(contrasts), _seed_table(results[first.name], first)
    method = prose.method(contrasts)
    lines = [
        textwrap.fill(line, WIDTH)
        for line in (method, *(f"Note: {n}" for n in (UNCHECKED, *notes)))
    ]
    shown_tables = [as_text(one) for one in (verdicts, seeds) if one.rows]
    log.info(text := "\n\n".join([*shown_tables, *outlook_sections(ahead), *lines]))

    found = [verdicts, summary_table(by_metric), seeds, *outlook.tables(ahead)]
    draft = ReportDraft(found)
    with figures.styled():
        forest = None
        if pairs:
            forest = draft.add_figure("forest", figures.forest(by_metric[0]), "Forest plot")
        picture = outlook_picture(draft, ahead)
    words: dict[str, Any] = {
        "study": path.name,
        "claims": [],
        "verdicts": list(map(verdict_in_words, contrasts)),
        "outlook": outlook.sentences(ahead),
        "method": method,
        "methods": f"We compared the results in {path.name} with satlab. {method} {UNCHECKED}",
        "notes": [UNCHECKED, *notes],
        "commands": [command],
    }
    absent: dict[str, Any] = {"curves": [], "laws": None, "rates": None, "evaluations": {}}
    shown = {"confounds": ["Not checked."], "forest": forest, "ahead": picture}
    draft.add_pages(TEMPLATE, words | absent | shown)
    draft.save(out, words | {"confounds": []} | outlook.data(ahead))
    store_forecasts(out, ahead.unsaved)
    log.info(f"\nReport: {out / 'report.html'}")
    return text


def _seed_table(results: Results, metric: Metric) -> Table:
    seeds = list(dict.fromkeys(seed for own in results.values() for seed in own))
    rows = []
    for arm, own in results.items():
        cells = {seed: "no result" if math.isnan(value) else value for seed, value in own.items()}
        rows.append([arm, *map(cells.get, seeds)])
    columns = [Column("arm"), *(Column(f"seed {seed}", ".4f") for seed in seeds)]
    return Table("seeds", f"Every seed's {metric.name}", columns, rows)
