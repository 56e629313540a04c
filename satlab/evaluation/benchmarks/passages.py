"""Cut a retrieval task's long passage as "Just read twice" (arXiv 2407.05483) does.

TriviaQA and DROP keep the passage's start. The others keep a window around the answer.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from satlab.evaluation.benchmarks.tasks.functions import Item, passage_prompt

Encode = Callable[[str], list[int]]
# It is added to these tasks' versions, so that scores under another cut count as other scores.
CUT_VERSION = "+passage-cut"


class Cloze(NamedTuple):
    text: str  # the passage, and then the question
    question_at: int
    answers: Sequence[str] = ()  # Without any, the passage keeps its start.
    key: str = ""  # It names the answer in a form or a web page.


def _from_the_start(item: Item) -> Cloze:
    text = passage_prompt(item)
    return Cloze(text, text.rindex(f". {item['question'].strip()}"))


def _around_an_answer(item: Item) -> Cloze:
    return _from_the_start(item)._replace(answers=item["answers"])


def _around_a_field(item: Item) -> Cloze:
    """The text ends with the field's name, and SWDE has a line of its own before that."""
    text, key = item["text"].strip(), item["key"].strip()
    ending = rf"(Summary of information above\.*\s*)?{re.escape(key)}\W*\Z"
    question = re.search(ending, text, re.IGNORECASE)
    return Cloze(text, question.start() if question else _last_sentence(text), [item["value"]], key)


def _around_a_completion(item: Item) -> Cloze:
    text, passage = item["text"].strip(), item.get("context", "").strip()
    has_passage = passage and text.startswith(passage)
    return Cloze(text, len(passage) if has_passage else _last_sentence(text), [item["value"]])


CLOZES: dict[str, Callable[[Item], Cloze]] = {
    "swde": _around_a_field,
    "fda": _around_a_field,
    "squad_completion": _around_a_completion,
    "nq_passage": _around_an_answer,
    "triviaqa_passage": _from_the_start,
    "drop_passage": _from_the_start,
}


def cut_passage(task: str, item: Item, prompt: str, encode: Encode, room: int) -> list[int] | None:
    """At most `room` tokens that end with the whole question, or None to keep the prompt's end."""
    try:
        cloze = CLOZES[task](item)
    except KeyError:  # It is another task, or a user's that has only the name of one of these.
        return None
    tokens = encode(cloze.text)
    if len(tokens) <= room or not prompt.rstrip().endswith(cloze.text):
        return None  # If the item fits by itself, only the examples before it are cut.
    passage = cloze.text[: cloze.question_at].rstrip()
    end = len(encode(passage))
    width = room - len(tokens[end:])
    start = _window_start(passage, cloze, encode, width) if cloze.answers else 0
    if width <= 0 or start is None:
        return None
    return tokens[start : min(start + width, end)] + tokens[end:]


def _window_start(passage: str, cloze: Cloze, encode: Encode, width: int) -> int | None:
    def find(text: str) -> re.Match[str] | None:
        if not text.strip():
            return None
        return re.search(re.escape(text.strip()), passage, re.IGNORECASE)

    def tokens_before(position: int) -> int:
        return len(encode(passage[:position].rstrip()))

    if not (answer := next(filter(None, map(find, cloze.answers)), None)):
        return None
    first, last = map(tokens_before, answer.span())
    if (key := find(cloze.key)) and key.start() < answer.start():
        start = max(0, tokens_before(key.start()) - width // 2)
        if last <= start + width:
            return start
    # An answer that is longer than half of the window moves it on.
    return max(0, first - width // 2, min(first, last - width))


def _last_sentence(text: str) -> int:
    return max((stop.end() for stop in re.finditer(r"[.!?](?=\s)|\n", text)), default=0)
