import warnings
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure

from satlab.figures import render_figure
from satlab.study.report.figures import styled


@pytest.mark.parametrize("form", ["svg", "pdf", "png"])
def test_any_label_is_drawn_or_spelt_as_its_code(form):
    label = "基线\x07\x1b é"
    with styled(), warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of a missing character
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        axes.plot([0, 1], label=label)
        axes.set_yticks([0], [label])
        figure.legend()
        content = render_figure(figure, form, dpi=50)
    if form == "svg":
        text = "".join(ElementTree.fromstring(content).itertext())
        assert text.count("\\x07\\x1b é") == 2
        assert "基线" in text or "\\u57fa\\u7ebf" in text
