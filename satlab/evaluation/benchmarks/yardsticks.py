"""The standard error and the chance level of a task's score. NaN where they cannot be had."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from lm_eval.api import metrics

from satlab.evaluation.benchmarks.adapter import Adapter
from satlab.evaluation.finding import mean_and_error

RESAMPLES = 200
MEANS = (metrics.mean, np.mean)

Sample = dict[str, Any]  # an item, as the harness logs it


def standard_error(task: Any, metric: str, samples: Sequence[Sample]) -> float:
    """A score's standard error, which the harness lacks for perplexities and retrieval tasks."""
    aggregate = _aggregate(task, metric)
    items = [sample[metric] for sample in samples if metric in sample]
    if aggregate in MEANS:
        return mean_and_error(items)[1]
    if aggregate is None or len(items) < 2:
        return math.nan
    draws = random.Random(0)
    resampled = [aggregate(draws.choices(items, k=len(items))) for _ in range(RESAMPLES)]
    return float(np.std(resampled, ddof=1))


def chance(adapter: Adapter, task: Any, metric: str, samples: Sequence[Sample]) -> float:
    """The score of a model that picks among the choices, or else among all tokens, evenly."""
    if (aggregate := _aggregate(task, metric)) is None:
        return math.nan
    outcomes = defaultdict(list)
    try:
        for sample in samples:
            if metric not in sample:
                continue
            for guess in _guesses(adapter, task, sample, is_undecided=metric == "brier_score"):
                outcomes[sample["doc_id"]].append(
                    task.process_results(sample["doc"], guess)[metric]
                )
        if aggregate in MEANS:  # in which an item with more choices must not weigh more
            return float(np.mean(list(map(np.mean, outcomes.values()))))
        return float(aggregate([outcome for own in outcomes.values() for outcome in own]))
    except Exception:  # a task's own code may reject a made-up response, and its score still holds
        return math.nan


def _aggregate(task: Any, metric: str) -> Callable[[list[Any]], float] | None:
    """The metric's aggregation, or None for a task's own, which may be slow or download."""
    found = task.aggregation().get(metric, metrics.mean)
    return found if found in MEANS or getattr(found, "__module__", "") == metrics.__name__ else None


def _guesses(adapter: Adapter, task: Any, sample: Sample, is_undecided: bool) -> list[list[Any]]:
    requests, per_token = sample["arguments"], -math.log(adapter.loaded.model.spec.vocab_size)
    match task.OUTPUT_TYPE:
        case "multiple_choice" if is_undecided:
            return [[(0.0, False)] * len(requests)]
        case "multiple_choice":  # each choice wins once
            choices = len(task.doc_to_choice(sample["doc"]))
            unconditional = [(0.0, False)] * (len(requests) - choices)
            ranks = [[(n - winner) % choices for n in range(choices)] for winner in range(choices)]
            return [[*((-100.0 * rank, False) for rank in own), *unconditional] for own in ranks]
        case "loglikelihood":
            return [[(per_token * len(adapter.pair(*pair)[1]), False) for pair in requests]]
        case "loglikelihood_rolling":
            return [[per_token * len(adapter.tok_encode(text)) for (text,) in requests]]
    responses = sample["filtered_resps"]
    return [["" if isinstance(said, str) else [""] * len(said) for said in responses]]
