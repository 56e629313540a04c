"""What the task files beside this one call."""

import math
import re
from collections.abc import Sequence
from typing import Any

Item = dict[str, Any]


def passage_prompt(item: Item) -> str:
    """The passage, less TriviaQA's markup, and then the start of a sentence. Some passages already
    end with that."""
    question = item["question"].strip()
    passage = re.sub(r"\[(PAR|DOC|TLE)\]", "", item["context"]).strip()
    passage = re.sub(rf"({re.escape(question)})+\Z", "", passage, flags=re.IGNORECASE)
    return f"{passage.strip().strip('.')}. {question}"


def contains_an_answer(item: Item, outputs: Sequence[str]) -> dict[str, float]:
    answers = [answer.lower() for answer in item["answers"] if answer.strip()]
    return {"contains": float(any(answer in outputs[0].lower() for answer in answers))}


def with_a_relevant_passage(items: Any) -> Any:
    return items.filter(lambda item: any(item["passages"]["is_selected"]))


def first_relevant(item: Item) -> int:
    return int(item["passages"]["is_selected"].index(1))


def passage_contexts(item: Item) -> list[str]:
    return [f"Passage: {text}\nQuestion:" for text in item["passages"]["passage_text"]]


def query(item: Item) -> str:
    return str(item["query"]).strip()


def reciprocal_rank(item: Item, likelihoods: Sequence[tuple[float, bool]]) -> dict[str, float]:
    """The reciprocal rank of the first relevant passage, and what a random order would give."""
    relevant = item["passages"]["is_selected"]
    order = sorted(range(len(relevant)), key=lambda number: -likelihoods[number][0])
    rank = 1 + [relevant[number] for number in order].index(1)
    n, k = len(relevant), sum(relevant)
    chance = sum(math.comb(n - at, k - 1) / at for at in range(1, n + 1)) / math.comb(n, k)
    return {"mrr": 1 / rank, "mrr_chance": chance, "acc": float(rank == 1)}
