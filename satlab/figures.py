"""Render a figure so that any label can be read in it."""

import io
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter

USUAL_FONT = "DejaVu Sans"


def render_figure(figure: Figure, form: str, dpi: int) -> bytes:
    """Returns the figure's file. A character that no installed font has is shown as its code."""
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            labels = [label.get_text() for label in axis.get_ticklabels()]
            if any(map(_unusual, labels)):  # Their text is set anew at every drawing.
                axis.set_major_formatter(FuncFormatter(_legibly(axis.get_major_formatter())))
                axis.set_tick_params(labelfontfamily=_fonts("".join(labels)))
    for text in figure.findobj(Text):
        if _unusual(text.get_text()):
            text.set_fontfamily(_fonts(text.get_text()))
            text.set_text(_legible(text.get_text()))
    content = io.BytesIO()
    figure.savefig(content, format=form, dpi=dpi)
    return content.getvalue()


def _legibly(formatter: Callable[..., str]) -> Callable[..., str]:
    return lambda *tick: _legible(formatter(*tick))


def _legible(text: str) -> str:
    return "".join(char if _font_of(char) else ascii(char)[1:-1] for char in text)


def _unusual(text: str) -> bool:
    return any(_font_of(character) != USUAL_FONT for character in text)


def _fonts(text: str) -> Any:
    return list(dict.fromkeys([USUAL_FONT, *filter(None, map(_font_of, text))]))


@cache
def _font_of(character: str) -> str | None:
    if character == "\n":
        return USUAL_FONT
    if not character.isprintable() and character not in "\N{NO-BREAK SPACE}\N{THIN SPACE}":
        return None
    if ord(character) in _characters(font_manager.findfont(USUAL_FONT)):
        return USUAL_FONT
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        # The last resort has a box for every character, and emoji fonts cannot be scaled.
        is_usable = not any(word in font.name for word in ("Last Resort", "Emoji"))
        if is_usable and Path(font.fname).exists() and ord(character) in _characters(font.fname):
            return font.name
    return None


@cache
def _characters(font: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(font).get_charmap())
