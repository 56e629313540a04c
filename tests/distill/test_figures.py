from types import SimpleNamespace

from satlab.distill.report.bleu import Interval
from satlab.distill.report.figures import Point, share_against_length
from satlab.distill.report.results import Result
from tests.distill.helpers import SHAPE, plan_of


def fit(steps, share, *overrides, seed=0):
    plan = plan_of(*SHAPE, f"budget.steps={steps}", "batch.sequences=10", *overrides)
    record = SimpleNamespace(
        stage=plan.stage, seed=seed, steps=plan.steps, definition=plan.definition("")
    )
    interval = Interval(share, share - 0.01, share + 0.02)
    return Point(Result("", None, record, None, None), Interval(0, 0, 0), interval, 0)


def curves(*points):
    (axes,) = share_against_length(points).axes
    return dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True)), axes


def test_only_fits_of_one_student_and_seed_share_a_curve():
    others = [
        fit(2, 0.1, "student.method=elr"),
        fit(3, 0.1, "student.size=l"),
        fit(5, 0.1, "student.layers=1"),
        fit(6, 0.1, seed=1),
        fit(7, 0.1, "control=finetune"),
        *(fit(steps, 0.1, "control=mean") for steps in (8, 9)),
    ]
    assert share_against_length([fit(4, 0.3), *others]) is None
    lines, axes = curves(fit(16, 0.6, "optim.lr=0.1"), fit(4, 0.3), *others)
    assert list(lines) == ["encoder (ALR), hidden 6, layers 0+1, seed 0"]
    (line,), (bars,) = lines.values(), axes.collections
    assert line.get_xydata().tolist() == [[40, 0.3], [160, 0.6]] and line.get_linestyle() == "-"
    assert bars.get_segments()[1].round(2).tolist() == [[160, 0.59], [160, 0.62]]


def test_several_rates_at_one_length_are_not_joined():
    lines, _ = curves(fit(4, 0.3), fit(4, 0.2, "optim.lr=0.1"), fit(16, 0.6))
    (line,) = lines.values()
    assert len(line.get_xdata()) == 3 and line.get_linestyle() == "None"
