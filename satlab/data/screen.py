"""Decide what training gets of each document: all of it, none, or what is not held out."""

import hashlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

from satlab.data.excision import Excision
from satlab.data.parallel import map_in_order
from satlab.data.sources.text import Document, Position, flaw, tidy
from satlab.data.unseen import UnseenText

# So much of its neighbours is searched with a batch, for a stretch that runs across its edge.
CONTEXT_CHARS = 2**12


class Verdict(NamedTuple):
    text: str = ""  # what training gets
    content: bytes = b""  # the same in UTF-8, which would be slow to make again for each use
    reason: str | None = None  # why that is nothing, unless this is the validation document itself
    cut_bytes: int = 0  # of held-out text that stood in the document


def keep(text: str) -> Verdict:
    return Verdict(text, text.encode())


class Judged(NamedTuple):
    """A batch of documents, with the training text on both sides of it."""

    verdicts: list[Verdict]
    last: Position
    tail: str  # of the training text so far, which the next batch has before it
    before: str = ""
    after: str = ""

    def without(self, excision: Excision) -> list[Verdict]:
        """Each piece that is left of a document becomes a document, so that no text is made up."""
        contents = [verdict.content for verdict in self.verdicts]
        remains = excision.cut(contents, self.before.encode(), self.after.encode())
        verdicts = self.verdicts.copy()
        for number in sorted(remains, reverse=True):
            pieces = list(map(keep, remains[number]))
            cut_bytes = len(contents[number]) - sum(len(piece.content) for piece in pieces)
            verdicts[number : number + 1] = [Verdict(cut_bytes=cut_bytes), *pieces]
        return verdicts


@dataclass(frozen=True)
class Screen:
    places: set[Position]  # of this source's validation documents; the rest covers every source's
    hashes: set[bytes]
    groups: set[str]
    cuts: dict[bytes, int]
    test: UnseenText

    def judge(self, document: Document) -> Verdict:
        text = document.text
        try:
            content = text.encode()
        except UnicodeEncodeError:
            content = b""
        if not content or text.isspace():
            return Verdict(reason=flaw(text))
        if self.test.holds(document):
            return Verdict(reason="in the test split")
        if document.place in self.places:
            return Verdict()
        own_hash = hashlib.sha256(content).digest()
        if own_hash in self.hashes:
            return Verdict(reason="copy of a validation document")
        if document.group in self.groups:
            return Verdict(reason="in a held-out group")
        if own_hash in self.cuts:
            return keep(tidy(text[: self.cuts[own_hash]]))
        return Verdict(text, content)

    def judge_batches(
        self, batches: Iterable[list[Document]], workers: int, before: str = ""
    ) -> Generator[Judged]:
        def judge(batch: list[Document]) -> Judged:
            return Judged(list(map(self.judge, batch)), batch[-1].place, "")

        with closing(map_in_order(judge, batches, workers)) as judged:
            for batch, following in pairwise(chain(judged, [Judged([], Position(0, 0), "")])):
                ends = _until_enough(verdict.text for verdict in reversed(batch.verdicts))
                tail = "".join([before, *(end[-CONTEXT_CHARS:] for end in ends[::-1])])
                starts = _until_enough(verdict.text for verdict in following.verdicts)
                after = "".join(start[:CONTEXT_CHARS] for start in starts)
                yield batch._replace(tail=tail[-CONTEXT_CHARS:], before=before, after=after)
                before = tail[-CONTEXT_CHARS:]


def _until_enough(texts: Iterator[str]) -> Sequence[str]:
    taken, size = [], 0
    for text in texts:
        taken.append(text)
        size += len(text)
        if size >= CONTEXT_CHARS:
            break
    return taken
