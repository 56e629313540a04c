"""A source of text: numbered parts, such as files, that each give their documents in order."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

# The longest record. A long novel has about 3M characters, and JSON's escapes can make six of one.
MAX_RECORD_CHARS = 2**26


class Position(NamedTuple):
    part: int
    record: int


class Document(NamedTuple):
    text: str
    group: str | None  # the value of `data.group_by`
    place: Position


Records = Generator[tuple[str, str | None]]  # text and group


class Sample(NamedTuple):
    documents: list[Document]
    is_whole: bool


@dataclass
class TextSource:
    parts: Sequence[Callable[[], Records]]
    origin: str  # in words
    sizes: Sequence[int] | None = None  # of the parts, if they are files on disk
    revision: str | None = None
    is_streamed: bool = False
    is_shuffled: bool = False
    notes: list[str] = field(default_factory=list)

    def read(self, start: Position | None = None) -> Generator[Document]:
        first_part, skipped = start or (0, 0)
        for part in range(first_part, len(self.parts)):
            with closing(self._read_part(part)) as documents:
                yield from islice(documents, skipped if part == first_part else 0, None)

    def _read_part(self, part: int) -> Generator[Document]:
        with closing(self.parts[part]()) as records:
            for number, (text, group) in enumerate(records):
                yield Document(text, group, Position(part, number))

    def front(self, size: int) -> Sample:
        """Read the first `size` bytes or so, without the documents that no split takes."""
        with closing(self.read()) as documents:
            taken, left = _take(documents, size)
        return Sample(taken, is_whole=left > 0)

    def sample(self, size: int) -> Sample:
        """Files are sorted, so unlike `front`, this samples the start of every file."""
        sample = self.front(size)
        if sample.is_whole or not self.sizes or len(self.sizes) == 1:
            return sample
        sample.documents.clear()
        due, total = 0.0, sum(self.sizes)
        for part, part_size in enumerate(self.sizes):
            due += size * part_size / total
            with closing(self._read_part(part)) as documents:
                taken, due = _take(documents, due)
            sample.documents.extend(taken)
        return sample


def flaw(text: str) -> str | None:
    """Returns the reason why no split takes this document, if there is one."""
    if not text or text.isspace():
        return "empty"
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair
        return "not valid Unicode"
    return None


def _take(documents: Iterator[Document], size: float) -> tuple[list[Document], float]:
    """Take documents until they hold `size` bytes, and tell how many bytes they fall short."""
    taken = []
    while size > 0 and (document := next(documents, None)):
        if not flaw(document.text):
            taken.append(document)
            size -= len(document.text.encode())
    return taken, size


def tidy(text: str) -> str:
    """Unify line ends and drop blank lines around a text, since both depend on how it was saved."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    start = text.rfind("\n", 0, len(text) - len(text.lstrip(" \t\n"))) + 1
    stop = text.find("\n", len(text.rstrip(" \t\n")))
    return text[start : None if stop < 0 else stop]


def break_near(text: str, start: int, stop: int) -> int:
    """Find the last end of a paragraph in the range, or else of a line or word, or else `stop`."""
    ends = (text.rfind(mark, start, stop) for mark in ("\n\n", "\n", " "))
    return next((end for end in ends if end >= 0), stop)
