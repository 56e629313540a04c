"""The figures of a distillation's report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, PercentFormatter

from satlab.distill.records import Losses
from satlab.distill.report.bleu import Interval
from satlab.distill.report.results import Result
from satlab.study.report.figures import COLOURS, style_of

MARKERS = "os^D"


class Point(NamedTuple):
    result: Result
    bleu: Interval
    share: Interval | None  # of the teacher's BLEU
    speed: float


def bleu_against_cost(points: Sequence[Point]) -> Figure:
    """Plot BLEU against size and against speed. The first point is the teacher's."""
    families: defaultdict[str, list[Point]] = defaultdict(list)
    for point in sorted(points[1:], key=lambda point: point.result.score.params):
        families[point.result.family].append(point)
    named = {"teacher": [points[0]]} | dict(sorted(families.items()))
    figure = Figure(figsize=(12, 4.4 + 0.11 * len(named)), layout="constrained")
    by_size, by_speed = figure.subplots(1, 2, sharey=True)
    handles = []
    for number, own in enumerate(named.values()):
        colour = style_of(number)["color"]
        marker = MARKERS[number // len(COLOURS) % len(MARKERS)]
        values, lows, highs = zip(*(point.bleu for point in own), strict=True)
        sizes, speeds = [point.result.score.params for point in own], [point.speed for point in own]
        for axes, along, line in ((by_size, sizes, "-"), (by_speed, speeds, "")):
            axes.vlines(along, lows, highs, color=colour, linewidth=1)
            style = {"color": colour, "marker": marker, "linestyle": line, "linewidth": 1}
            drawn = axes.plot(along, values, clip_on=False, **style)  # a BLEU can be 0
        handles += drawn
    for axes, label in ((by_size, "parameters of the whole model"), (by_speed, "decoded tokens/s")):
        axes.axhline(points[0].bleu.value, color=style_of(0)["color"], linestyle=":", linewidth=1)
        _log_axis(axes, label)
    by_size.set(ylabel="BLEU, with its 95% interval", ylim=(0, None))
    figure.legend(handles, list(named), loc="outside lower center", ncols=2, fontsize="small")
    return figure


def share_against_length(points: Sequence[Point]) -> Figure | None:
    """Plot the students that were fitted at several lengths, if there are any."""
    fits: defaultdict[str, list[tuple[int, float, float, float]]] = defaultdict(list)
    for result, _, share, _ in points:
        if share and result.record.stage == "fit" and result.students[0].form != "mean":
            (shape,), record = result.students, result.record
            layers = "+".join(map(str, shape.layers))
            name = f"{result.family}, hidden {shape.hidden:,}, layers {layers}, seed {record.seed}"
            fits[name].append((record.steps * record.definition["batch_sequences"], *share))
    curves = {name: own for name, own in fits.items() if len({fit[0] for fit in own}) > 1}
    if not curves:
        return None
    figure = Figure(figsize=(7, 4 + 0.2 * len(curves)), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color=style_of(0)["color"], linestyle=":", linewidth=1)
    for number, (name, own) in enumerate(curves.items(), start=1):
        lengths, shares, lows, highs = zip(*sorted(own), strict=True)
        style = style_of(number)
        if len(set(lengths)) < len(lengths):  # They differ in more, such as the rate.
            style |= {"linestyle": ""}
        axes.vlines(lengths, lows, highs, color=style["color"], linewidth=1)
        axes.plot(lengths, shares, marker="o", markersize=4, label=name, clip_on=False, **style)
    _log_axis(axes, "sentences in the fit, with repeats")
    axes.set(ylabel="share of the teacher's BLEU, with its 95% interval", ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", fontsize="small")
    return figure


def _log_axis(axes: Axes, label: str) -> None:
    axes.set(xscale="log", xlabel=label)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter("")


def loss_by_layer(measured: Sequence[tuple[Result, Losses]]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, handles = figure.subplots(), []
    for number, (_, losses) in enumerate(measured, start=1):
        changes = [loss - losses.teacher for loss in losses.by_layer.values()]
        handles += axes.plot(list(losses.by_layer), changes, marker="o", **style_of(number))
    axes.axhline(0, **style_of(0))
    axes.set(xlabel="the layer that is replaced", ylabel="nats above the teacher")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    labels = [f"{result.label}, seed {result.record.seed}" for result, _ in measured]
    figure.legend(handles, labels, loc="outside right center")
    return figure
