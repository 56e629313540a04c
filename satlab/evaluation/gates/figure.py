"""The gates' heat maps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_WRITTEN_CELLS = 64


def draw_gates(details: dict[str, Any], figure: "Figure") -> None:
    layers, categories = details["layers"], details["categories"]
    figure.set_figheight(max(7, 2.5 + 0.34 * len(layers)))
    panels = figure.subplot_mosaic("mmsscc;zzzaaa")
    heads = list(map(str, range(details["mean"].shape[1])))
    by_category = np.transpose([category["mean"] for category in categories.values()])
    _heat_map(panels["m"], "Mean gate", details["mean"], layers, heads)
    _heat_map(panels["s"], "Sparsity: the share that is shut", details["sparsity"], layers, heads)
    _heat_map(panels["c"], "Mean gate by token category", by_category, layers, list(categories))
    for label in panels["c"].get_xticklabels():
        label.set(rotation=40, horizontalalignment="right")
    for panel, key, words in (("z", "zeroed", "zeroed"), ("a", "at_mean", "set to its mean")):
        by_head, by_layer = np.array(details[key]["by_head"]), np.array(details[key]["by_layer"])
        rises = np.column_stack((by_head[..., 0], by_layer[:, 0]))
        _heat_map(
            panels[panel], f"Rise of the loss with a gate {words}", rises, layers, [*heads, "all"]
        )
    for panel in "msza":
        panels[panel].set_xlabel("key-value head")


def _heat_map(
    axes: "Axes", title: str, cells: ArrayLike, rows: Sequence[str], columns: Sequence[str]
) -> None:
    values = np.asarray(cells)
    largest = np.abs(values).max() or 1
    colours, lowest = ("RdBu_r", -largest) if values.min() < 0 else ("Reds", 0)
    image = axes.imshow(values, colours, aspect="auto", vmin=lowest, vmax=largest)
    axes.figure.colorbar(image)
    axes.set(title=title, ylabel="layer")
    axes.set_yticks(range(len(rows)), rows, fontsize=8)
    axes.set_xticks(range(len(columns)), columns, fontsize=8 if len(columns) < 18 else 5)
    if values.size <= MAX_WRITTEN_CELLS and len(columns) < 10:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if abs(value) > 0.6 * largest else "black"
            written = f"{value:.2f}" if largest >= 0.1 else f"{value:.4f}"
            axes.text(column, row, written, ha="center", va="center", color=colour, fontsize=7)
