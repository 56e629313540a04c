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


class Screened(NamedTuple):
    """The outcome of screening a document."""

    text: str = ""  # what training gets
    content: bytes = b""  # the same in UTF-8, which would be slow to make again for each use
    reason: str | None = None  # why that is nothing, unless this is the validation document itself
    cut_bytes: int = 0  # of held-out text that stood in the document


def kept_whole(text: str) -> Screened:
    return Screened(text, text.encode())


class ScreenedBatch(NamedTuple):
    """A batch of documents, with the training text on both sides of it."""

    outcomes: list[Screened]
    last: Position
    before: str
    after: str
    tail: str  # of the training text so far, which the next batch has before it

    def without(self, excision: Excision) -> list[Screened]:
        """Each piece that is left of a document becomes a document, so that no text is made up."""
        contents = [outcome.content for outcome in self.outcomes]
        remains = excision.cut(contents, self.before.encode(), self.after.encode())
        outcomes = self.outcomes.copy()
        for number in sorted(remains, reverse=True):
            pieces = list(map(kept_whole, remains[number]))
            cut_bytes = len(contents[number]) - sum(len(piece.content) for piece in pieces)
            outcomes[number : number + 1] = [Screened(cut_bytes=cut_bytes), *pieces]
        return outcomes


@dataclass(frozen=True)
class Screen:
    places: set[Position]  # of this source's validation documents; the rest covers every source's
    contents: set[bytes]
    lengths: set[int]  # of those, which spare most documents the hashing
    groups: set[str]
    cuts: dict[bytes, int]
    test: UnseenText

    def apply(self, document: Document) -> Screened:
        text = document.text
        try:
            content = text.encode()
        except UnicodeEncodeError:
            content = b""
        if not content or text.isspace():
            return Screened(reason=flaw(text))
        if self.test.holds(document):
            return Screened(reason="in the test split")
        if document.place in self.places:
            return Screened()
        if len(content) in self.lengths and content in self.contents:
            return Screened(reason="copy of a validation document")
        if document.group in self.groups:
            return Screened(reason="in a held-out group")
        if self.cuts and (cut := self.cuts.get(text_hash(text))):
            return kept_whole(tidy(text[:cut]))
        return Screened(text, content)

    def apply_to_batches(
        self, batches: Iterable[list[Document]], before: str = ""
    ) -> Iterator[ScreenedBatch]:
        screened = ((list(map(self.apply, batch)), batch[-1].place) for batch in batches)
        for (outcomes, last), (following, _) in pairwise(chain(screened, [([], Position(0, 0))])):
            ends = [text[-CONTEXT_CHARS:] for text in _first_texts(reversed(outcomes))]
            tail = "".join([before, *reversed(ends)])[-CONTEXT_CHARS:]
            after = "".join(text[:CONTEXT_CHARS] for text in _first_texts(following))
            yield ScreenedBatch(outcomes, last, before, after, tail)
            before = tail


def _first_texts(outcomes: Iterable[Screened]) -> Iterator[str]:
    size = 0
    for outcome in outcomes:
        yield outcome.text
        size += len(outcome.text)
        if size >= CONTEXT_CHARS:
            return
