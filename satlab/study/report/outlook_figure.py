"""One figure for the losses, gaps and compute multiples of ladders, with their forecasts."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from satlab.study.ladders.outlook import Outlook
from satlab.study.report.figures import style_of


def draw_outlook(outlook: Outlook) -> Figure:
    figure = Figure(figsize=(13 if outlook.trends else 7, 4.4), layout="constrained")
    losses, *others = figure.subplots(1, 3 if outlook.trends else 1, squeeze=False)[0]
    colours = {one.name: style_of(n)["color"] for n, one in enumerate(outlook.ladders)}
    _draw_losses(losses, outlook, colours)
    if others:
        _draw_gaps(others[0], others[1], outlook, colours)
    for axes in (losses, *others):
        axes.set(xscale="log", xlabel="training FLOPs")
        axes.xaxis.set_major_formatter("{x:.0e}")
        axes.xaxis.set_minor_formatter("")
    handles = [Line2D([], [], color=colour, marker="o") for colour in colours.values()]
    labels = list(colours)
    if outlook.forecasts:
        handles.append(Line2D([], [], color="black", marker="D", markerfacecolor="white", ls=""))
        labels.append("forecast, with its interval")
    figure.legend(handles, labels, loc="outside lower center", ncols=min(6, len(labels)))
    return figure


def _draw_losses(axes: Axes, outlook: Outlook, colours: dict[str, str]) -> None:
    for ladder in outlook.ladders:
        points = [(rung.scale.flops, rung.loss) for rung in ladder.rungs]
        axes.plot(*np.transpose(points), "o", markersize=4, color=colours[ladder.name])
    for one in outlook.forecasts:
        colour, least = colours[one.ladder.name], one.ladder.rungs[0].scale.flops
        multiples = np.geomspace(least / one.target.flops, 1)
        scales = [one.ladder.along_path(one.target, multiple) for multiple in multiples]
        along = [scale.flops for scale in scales]
        axes.plot(along, list(map(one.predict, scales)), "--", color=colour, linewidth=1)
        _forecast(axes, one.target.flops, one.loss, colour)
    axes.set(title=outlook.metric.name, ylabel="mean over the seeds")


def _draw_gaps(gaps: Axes, multiples: Axes, outlook: Outlook, colours: dict[str, str]) -> None:
    for trend in outlook.trends:
        pair, colour = trend.pair, colours.get(trend.pair.arm.name, "black")
        flops = np.array([rung.scale.flops for rung in pair.baseline.rungs])
        for seed in pair.arm.seeds:
            gaps.plot(flops, pair.gaps(seed), ".", color=colour, alpha=0.6)
        decades = np.log10(flops) - np.log10(flops).mean()
        gaps.plot(flops, trend.pooled.paired.mean + trend.slope.paired.mean * decades, color=colour)
        if trend.multiple:
            multiples.plot(flops, trend.multiple.by_rung, marker=".", color=colour)
    for one in outlook.forecasts:
        for gap in one.differences:
            _forecast(gaps, gap.baseline_target.flops, gap.nats, colours[one.ladder.name])
            _forecast(multiples, gap.baseline_target.flops, gap.multiple, colours[one.ladder.name])
    gaps.axhline(0, color="#777777", linewidth=1)
    gaps.set(title="Paired difference", ylabel="arm minus baseline; a dot per seed")
    multiples.axhline(1, color="#777777", linewidth=1)
    multiples.set(title="Compute multiple", ylabel="what the baseline needs for the same loss")
    multiples.set_yscale("log", base=2)
    multiples.yaxis.set_major_formatter("{x:.3g}")
    multiples.yaxis.set_minor_formatter("")
    low, high = multiples.get_ylim()
    multiples.set_ylim(min(low, 0.45), max(high, 2.2))


def _forecast(axes: Axes, flops: float, figures: Any, colour: str) -> None:
    """An end of the interval that is out of the law's reach is left open, as a dotted line."""
    value, *ends = figures
    if value is None:
        return
    for end, beyond in zip(ends, (value / 2, value * 2), strict=True):
        style = ":" if end is None else "-"
        axes.plot([flops] * 2, [value, beyond if end is None else end], style, color=colour)
    axes.plot(flops, value, "D", color=colour, markerfacecolor="white")
