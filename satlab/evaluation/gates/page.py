"""A page with a text's tokens coloured by their gates."""

from collections.abc import Mapping, Sequence
from html import escape

import numpy as np
from numpy.typing import NDArray

BLUE, ORANGE = "0 114 178", "230 120 0"
STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em; }
summary { font-weight: 600; margin-top: 1em; cursor: pointer; }
.text { font: 13px/1.7 monospace; white-space: pre-wrap; overflow-wrap: anywhere; }
.text span { border-right: 1px solid white; }
"""


def gate_page(title: str, texts: Sequence[str], gates: Mapping[str, NDArray[np.float32]]) -> str:
    """The page as HTML. `gates` has [tokens, heads] for each layer."""
    views = {"All layers": np.concatenate(list(gates.values()), axis=1)}
    views |= {f"Layer {label}": values for label, values in gates.items()}
    sections = [
        _section(name, texts, values.mean(1), is_open=number == 0)
        for number, (name, values) in enumerate(views.items())
    ]
    return (
        f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f"<title>Gates of {escape(title)}</title>\n<style>{STYLE}</style>\n"
        f"<h1>Gates of {escape(title)}</h1>\n"
        "<p>Each token's gate on the first layer's values, as a mean over heads. Orange is "
        "positive, and blue negative. Point at a token for its value.</p>\n"
        f"{''.join(sections)}</html>\n"
    )


def _section(name: str, texts: Sequence[str], means: NDArray[np.float32], is_open: bool) -> str:
    largest = float(np.abs(means).max())
    spans = []
    for text, mean in zip(texts, means.tolist(), strict=True):
        colour = f"rgb({BLUE if mean < 0 else ORANGE} / {0.8 * abs(mean) / (largest or 1):.2f})"
        spans.append(f'<span title="{mean:.4f}" style="background: {colour}">{escape(text)}</span>')
    return (
        f"<details{' open' if is_open else ''}><summary>{escape(name)}: the strongest colour is "
        f'{largest:.3g}</summary><div class="text">{"".join(spans)}</div></details>\n'
    )
