"""What the report says of one group: of translators, or of a language model's students."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from satlab.distill.records import TestSet
from satlab.distill.report import figures
from satlab.distill.report.bleu import RESAMPLES, resampled_bleu, signature
from satlab.distill.report.results import Result
from satlab.study.report.formats import Table, columns_from

SAMPLES = 3


class Section(NamedTuple):
    tables: list[Table]  # the main result first
    lines: list[str]
    figures: dict[str, Figure]


def translation_section(group: Sequence[Result], test: TestSet, number: int) -> Section:
    teacher = group[0]
    decoded = [result.score.translations for result in group if result.score.translations]
    bleus = [resampled_bleu(own.hypotheses, test.references) for own in decoded]
    rows: list[list[Any]] = []
    points = []
    for result, own, bleu in zip(group, decoded, bleus, strict=True):
        share = bleu.share_of(bleus[0]) if result.students else None
        sizes = [sum(shape.params for shape in result.students), result.score.params]
        figures_of_run = [*bleu.interval(), *(share or [None] * 3), result.claim, *sizes]
        rows.append(
            [*_names(result), *figures_of_run, own.tokens_per_second, result.score.audit.outcome]
        )
        points.append(figures.Point(result, bleu.interval(), share, own.tokens_per_second))
    columns = columns_from(
        "arm", "seed:d", "BLEU:.1f", "low:.1f", "high:.1f", "share:.1%", "share, low:.1%",
        "share, high:.1%", "claimed", "students' parameters:,", "all parameters:,",
        "tokens/s:,.0f", "audit",
    )  # fmt: skip
    beam = decoded[0].beam
    decoding = "greedy" if beam == 1 else f"a beam of {beam}"
    title = f"BLEU ({decoding}) of teacher {teacher.record.arm_hash}, seed {teacher.record.seed}"
    devices = sorted({own.device for own in decoded})
    lines = [
        *test.summary,
        f"Every arm is scored on the same {len(test.references):,} sentences, by sacreBLEU "
        f"({signature()}). The share is of the teacher's BLEU.",
        f"The 95% intervals are from {RESAMPLES:,} resamples of the sentences, paired for the "
        "share. They leave out variation between seeds, and are not corrected for their number.",
        f"Decoding was timed once, in float32, on {' and on '.join(devices)}.",
    ]
    if test.bleu_with_long is not None:
        lines.append(
            f"With the sentences over the limit, the teacher has {test.bleu_with_long:.1f}."
        )
    tables = [
        Table(f"bleu-{number}", title, columns, rows),
        _fit_table(group, number),
        _sample_table(group, [own.hypotheses for own in decoded], test, number),
    ]
    pictures = {f"bleu-{number}": figures.bleu_against_cost(points)}
    if by_length := figures.share_against_length(points):
        pictures[f"lengths-{number}"] = by_length
    return Section(tables, lines + _audits(group), pictures)


def language_section(group: Sequence[Result], number: int) -> Section:
    measured = [(result, result.score.losses) for result in group if result.score.losses]
    teacher = measured[0][1]
    rows: list[list[Any]] = [["teacher", None, "none", teacher.teacher, *[None] * 3, ""]]
    for result, losses in measured:
        (shape,) = result.students
        cases = [(str(n), loss, shape.params_per_layer) for n, loss in losses.by_layer.items()]
        if len(cases) > 1:
            cases.append(("all of these", losses.together, shape.params))
        for layer, loss, params in cases:
            missed = result.unexplained.get(int(layer)) if layer.isdigit() else None
            change = loss - losses.teacher
            rows.append(
                [*_names(result), layer, loss, change, missed, params, result.score.audit.outcome]
            )
    columns = columns_from(
        "arm", "seed:d", "layer replaced", "loss:.4f", "change:+.4f", "unexplained:.1%",
        "students' parameters:,", "audit",
    )  # fmt: skip
    title = f"Validation loss of {group[0].record.origin}, at a context of {teacher.context:,}"
    lines = [
        "Losses are in nats per token, on the run's whole validation text, in float32. Teacher and "
        "students see the same windows. Layers count from 0.",
        "Unexplained is the share of the variance of the heads' output that a student misses.",
    ]
    picture = figures.loss_by_layer(measured)
    return Section(
        [Table(f"losses-{number}", title, columns, rows)],
        lines + _audits(group),
        {f"losses-{number}": picture},
    )


def _names(result: Result) -> list[Any]:
    return [result.label, result.record.seed]


def _audits(group: Sequence[Result]) -> list[str]:
    flagged = (result for result in group if result.score.audit.outcome != "clean")
    return list(
        dict.fromkeys(f"Audit of {result.label}: {result.score.audit}" for result in flagged)
    )


def _fit_table(group: Sequence[Result], number: int) -> Table:
    fits = [result for result in group if result.record.stage == "fit"]
    layers = sorted({layer for result in fits for layer in result.unexplained})
    rows = [
        [
            f"{result.label} (with the future in view)"
            if result.students[0].sees_future
            else result.label,
            result.record.seed,
            result.students[0].hidden or None,
            result.record.definition.get("optim", {}).get("lr"),
            *map(result.unexplained.get, layers),
        ]
        for result in fits
    ]
    columns = columns_from(
        "arm", "seed:d", "hidden:,", "rate:g", *(f"layer {n}:.1%" for n in layers)
    )
    title = "Each layer's fit: the share of its target's variance that is missed, in validation"
    return Table(f"fits-{number}", title, columns, rows)


def _sample_table(
    group: Sequence[Result], hypotheses: Sequence[list[str]], test: TestSet, number: int
) -> Table:
    rows: list[list[Any]] = []
    for at in dict.fromkeys(n * len(test.sources) // SAMPLES for n in range(SAMPLES)):
        rows += [
            [at + 1, "source", None, test.sources[at]],
            [at + 1, "reference", None, test.references[at]],
        ]
        rows += [
            [at + 1, *_names(result), own[at]]
            for result, own in zip(group, hypotheses, strict=True)
        ]
    title = "Sample translations, evenly spaced, with \ufffd for an unknown word"
    return Table(
        f"samples-{number}", title, columns_from("sentence:d", "from", "seed:d", "text"), rows
    )
