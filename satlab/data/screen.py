"""Decide what training gets of each document: all of it, none, or what is not held out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

from satlab.data.excision import Excision
from satlab.data.holdout import text_hash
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
    before: str
    after: str
    tail: str  # of the training text so far, which the next batch has before it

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
    contents: set[bytes]
    lengths: set[int]  # of those, which spare most documents the hashing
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
        if len(content) in self.lengths and content in self.contents:
            return Verdict(reason="copy of a validation document")
        if document.group in self.groups:
            return Verdict(reason="in a held-out group")
        if self.cuts and (cut := self.cuts.get(text_hash(text))):
            return keep(tidy(text[:cut]))
        return Verdict(text, content)

    def judge_batches(
        self, batches: Iterable[list[Document]], before: str = ""
    ) -> Iterator[Judged]:
        judged = ((list(map(self.judge, batch)), batch[-1].place) for batch in batches)
        for (verdicts, last), (following, _) in pairwise(chain(judged, [([], Position(0, 0))])):
            ends = [text[-CONTEXT_CHARS:] for text in _first_texts(reversed(verdicts))]
            tail = "".join([before, *reversed(ends)])[-CONTEXT_CHARS:]
            after = "".join(text[:CONTEXT_CHARS] for text in _first_texts(following))
            yield Judged(verdicts, last, before, after, tail)
            before = tail


def _first_texts(verdicts: Iterable[Verdict]) -> Iterator[str]:
    size = 0
    for verdict in verdicts:
        yield verdict.text
        size += len(verdict.text)
        if size >= CONTEXT_CHARS:
            return
