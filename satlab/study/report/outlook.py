"""Trends and forecasts in words, tables and data."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from satlab.study.contrast import Contrast
from satlab.study.ladders.outlook import Outlook
from satlab.study.ladders.trends import Trend
from satlab.study.report.tables import Table, columns_from

MULTIPLE_KEYS = ("compute_multiple", "compute_multiple_low", "compute_multiple_high")


def sentences(outlook: Outlook) -> list[str]:
    found = [_trend_in_words(trend, outlook) for trend in outlook.trends]
    for one in outlook.forecasts:
        beyond = one.target.flops / one.ladder.rungs[-1].scale.flops
        found.append(
            f"{one.ladder.name} is forecast to reach {one.loss.value:.4f} ({one.loss.low:.4f} to "
            f"{one.loss.high:.4f}) at {one.target}, by a law in {one.law}. That is {beyond:,.3g} "
            f"times its largest run. The held-out error is {one.held_out_error:.2%}."
        )
    return found


def _pooled(trend: Trend, outlook: Outlook) -> Contrast:
    return Contrast(trend.pair.arm.name, trend.pair.baseline.name, outlook.metric, trend.pooled)


def _trend_in_words(trend: Trend, outlook: Outlook) -> str:
    pooled, rungs = _pooled(trend, outlook), len(trend.pair.arm.rungs)
    words = [
        f"{pooled.arm} against {pooled.baseline}, over {rungs} sizes or budgets: {pooled.verdict}."
    ]
    if trend.is_crossing:
        words.append("There is a crossing: the gap changes sign with compute.")
    elif trend.direction == "unresolved":
        words.append("Whether the gap grows or shrinks with compute is unresolved.")
    else:
        words.append(f"The gap {trend.direction} with compute.")
    if multiple := trend.multiple:
        first, last = multiple.by_rung[0], multiple.by_rung[-1]
        words.append(
            f"For the same loss, {pooled.baseline} needs {first:.2f} times the compute at the "
            f"smallest, and {last:.2f} times at the largest."
        )
    if trend.fits_constant_multiple:
        words.append(
            "So the gap may shrink in nats only, as it does for a constant multiple of compute."
        )
    return " ".join(words)


def data(outlook: Outlook) -> dict[str, Any]:
    """The keys of report.json."""
    trends = []
    for one in outlook.trends:
        pooled, (low, high) = _pooled(one, outlook), one.slope.interval or (None, None)
        trends.append(
            {
                "arm": pooled.arm,
                "baseline": pooled.baseline,
                "seeds": len(one.pair.arm.seeds),
                "pooled_difference": one.pooled.paired.mean,
                "pooled_verdict": pooled.verdict,
                "slope": one.slope.paired.mean,
                "low": low,
                "high": high,
                "trend": one.direction,
                "crossing": one.is_crossing,
                "multiple_trend": one.multiple and one.multiple.trend,
            }
        )
    forecasts = [
        {
            "arm": one.ladder.name,
            **one.target._asdict(),
            "law": one.law,
            **dict(zip(("loss", "low", "high"), one.loss, strict=True)),
            "held_out_error": one.held_out_error,
            "differences": [
                {
                    "baseline": gap.baseline,
                    **dict(zip(("difference", "low", "high"), gap.nats, strict=True)),
                    "held_out_error_nats": gap.held_out_error,
                    "at_largest": gap.at_largest,
                    "at_largest_error_nats": gap.at_largest_error,
                    **dict(zip(MULTIPLE_KEYS, gap.multiple, strict=True)),
                }
                for gap in one.differences
            ],
        }
        for one in outlook.forecasts
    ]
    errors = [one.held_out_error for one in outlook.forecasts]
    return {
        "trends": trends,
        "forecasts": forecasts,
        "held_out_error": fmean(errors) if errors else None,
    }


def tables(outlook: Outlook) -> Iterator[Table]:
    found = data(outlook)
    rows = [
        [
            *(
                one[key]
                for key in ("arm", "baseline", "seeds", "pooled_difference", "pooled_verdict")
            ),
            *(one[key] for key in ("slope", "low", "high")),
            "crossing" if one["crossing"] else one["trend"],
            one["multiple_trend"],
        ]
        for one in found["trends"]
    ]
    columns = columns_from(
        "arm", "baseline", "seeds:d", "pooled difference:+.4f", "verdict", "slope:+.4f",
        "low:+.4f", "high:+.4f", "gap", "compute multiple",
    )  # fmt: skip
    yield Table("trends", "Trends, with the slope for ten times the compute", columns, rows)

    rows = [
        [
            one.ladder.name,
            one.target.params,
            one.target.tokens,
            one.target.flops,
            *one.loss,
            one.held_out_error,
        ]
        for one in outlook.forecasts
    ]
    columns = columns_from(
        "arm", "parameters:.3g", "tokens:.3g", "FLOPs:.3g", "forecast:.4f", "low:.4f", "high:.4f",
        "held-out error:.2%",
    )  # fmt: skip
    yield Table("forecasts", "Forecasts", columns, rows)

    rows = [[one["arm"], *gap.values()] for one in found["forecasts"] for gap in one["differences"]]
    columns = columns_from(
        "arm", "baseline", "forecast:+.4f", "low:+.4f", "high:+.4f", "held-out error:.4f",
        "at the largest run:+.4f", "its held-out error:.4f", "compute multiple:.2f",
        "multiple low:.2f", "multiple high:.2f",
    )  # fmt: skip
    yield Table("forecast_differences", "Forecast differences, in nats", columns, rows)

    rows = [
        [
            one.stored.arm,
            f"difference from {one.stored.baseline}" if one.stored.baseline else "loss",
            str(one.stored.made),
            one.stored.target.flops / one.stored.largest_fitted,
            one.stored.forecast.value,
            one.real,
            one.seeds,
            one.error,
            None if one.stored.baseline else one.error / one.real,
            "yes" if one.is_covered else "no",
        ]
        for one in outlook.scores
    ]
    columns = columns_from(
        "arm", "of", "made", "times the fitted compute:.3g", "forecast:.4f", "real:.4f", "seeds:d",
        "error:+.4f", "of the loss:+.2%", "in the interval",
    )  # fmt: skip
    yield Table("scores", "Earlier forecasts, against the real runs", columns, rows)
