"""Run one task or group, and set out its scores."""

import math
import random
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from lm_eval import evaluator

from satlab.errors import SatlabError, summarise
from satlab.evaluation.benchmarks.adapter import Adapter
from satlab.evaluation.benchmarks.catalogue import Catalogue
from satlab.evaluation.benchmarks.passages import CLOZES, CUT_VERSION
from satlab.evaluation.benchmarks.yardsticks import Sample, chance, standard_error
from satlab.evaluation.finding import Finding, table
from satlab.evaluation.loaded_model import LoadedModel
from satlab.files import safe_name

SEED = 1234  # the harness's own default
COLUMNS = ["task", "metric", "score", "stderr", "chance", "items", "cut"]

Scores = dict[str, Any]  # in the harness's form, such as "acc,none" and "acc_stderr,none"


def measure_task(
    loaded: LoadedModel, catalogue: Catalogue, name: str, limit: int | None, shots: int | None
) -> Finding:
    suite, adapter = catalogue.load(name), Adapter(loaded)
    try:
        output = _evaluate(adapter, suite, limit, shots)
        rows = _rows(adapter, suite, output)
    except Exception as error:  # a task runs code of its own
        reason = error if isinstance(error, SatlabError) else f"{summarise(error)}."
        raise SatlabError(f"The task {name} failed: {reason}") from error
    title, used = catalogue.title(name), set(output["n-shot"].values())
    shown = [row for row in rows if row["task"] == title] or rows
    text = table([list(row.values()) for row in shown], COLUMNS, labels=2)
    if shots and 0 in used:
        text += "\nshots is not used where a task's file sets num_fewshot: 0."
    if shortened := sum(map(len, adapter.shortened.values())):
        text += f"\n{shortened:,} answers were stopped at half of the context."
    # Another protocol has another name, so that it replaces no result and is taken for none.
    protocol = f"-{shots}shot" if shots in used else ""
    if limit:
        protocol += f"-first{limit}"
    details = {
        "harness": version("lm_eval"),
        "limit": limit,
        "seq_len": loaded.seq_len,
        "shots": output["n-shot"],
        "versions": {
            task: f"{stated}{CUT_VERSION}" if task in CLOZES else stated
            for task, stated in output["versions"].items()
        },
        "shortened_answers": shortened,
        "scores": rows,
    }
    metrics = {f"{row['task']}{protocol}/{row['metric']}": row["score"] for row in shown}
    return Finding(f"task-{safe_name(title)}{protocol}", metrics, details, text)


def _evaluate(adapter: Adapter, suite: dict[str, Any], limit: int | None, shots: int | None) -> Any:
    random.seed(0)
    np.random.seed(SEED)
    torch.manual_seed(SEED)
    for task in suite["tasks"].values():
        own = task.get_config("num_fewshot")
        task.set_config("num_fewshot", (own or 0) if shots is None or own == 0 else shots)
        task.set_fewshot_seed(SEED)
    return evaluator.evaluate(adapter, suite, limit=limit, bootstrap_iters=0)


def _rows(adapter: Adapter, suite: dict[str, Any], output: Any) -> list[dict[str, Any]]:
    """The rows of the table of scores, with the groups before their tasks."""
    tasks, groups = suite["tasks"], suite["groups"]
    scores, chances, rows = {}, {}, []
    for name, task in tasks.items():
        scores[name] = output["results"][name]
        chances[name] = _add_yardsticks(adapter, task, scores[name], output["samples"][name])
    for name, group in groups.items():
        scores[name], chances[name] = group.aggregate(scores), group.aggregate(chances)
    for name in (*groups, *tasks):
        leaves = (
            [member.task_name for member in groups[name].get_all_tasks()]
            if name in groups
            else [name]
        )
        items = sum(scores[leaf]["sample_len"] for leaf in leaves)
        cut = sum(len(adapter.cut[leaf]) for leaf in leaves)
        for metric, extractor in _metrics(scores[name]):
            key, error = f"{metric},{extractor}", scores[name][f"{metric}_stderr,{extractor}"]
            figures = (float(scores[name][key]), error if isinstance(error, float) else math.nan)
            row = (name, key.removesuffix(",none"), *figures, chances[name].get(key), items, cut)
            rows.append(dict(zip(COLUMNS, row, strict=True)))
    return rows


def _add_yardsticks(
    adapter: Adapter, task: Any, scores: Scores, samples: Sequence[Sample]
) -> Scores:
    """Puts the errors among the scores, and returns the chance levels in the same form."""
    chances: Scores = {"sample_len": scores["sample_len"]}
    for metric, extractor in _metrics(scores):
        own = [sample for sample in samples if sample["filter"] == extractor]
        scores[f"{metric}_stderr,{extractor}"] = standard_error(task, metric, own)
        stated = scores.get(f"{metric}_chance,{extractor}")
        chances[f"{metric},{extractor}"] = stated or chance(adapter, task, metric, own)
    return chances


def _metrics(scores: Scores) -> Iterator[tuple[str, str]]:
    """Each metric's name, and that of the filter that the model's output went through."""
    for key, value in list(scores.items()):
        metric, is_metric, extractor = key.partition(",")
        is_score = is_metric and not metric.endswith(("_stderr", "_chance"))
        if is_score and isinstance(value, int | float | np.number):
            yield metric, extractor
