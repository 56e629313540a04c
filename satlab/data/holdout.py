"""Choose the validation documents of a source, and keep them out of training."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from satlab.data.sources.text import Document, Position, Sample, TextSource, break_near, flaw, tidy
from satlab.data.tokenizers.base import Tokenizer
from satlab.data.unseen import UnseenText
from satlab.errors import SatlabError, counted
from satlab.spec.config import Source

# The split is decided on a sample of this size, so that `data.max_tokens` cannot move it.
SAMPLE_BYTES = 2**26
DEFAULT_SHARE = 0.025  # of a corpus that fits in the sample
DEFAULT_BYTES = 2**22  # of a larger one; about a million tokens
# `bpe` is trained after the split, so `data.val_tokens` reserves text for it at a generous rate.
MAX_BYTES_PER_TOKEN = 6
RATE_MARGIN = 1.25


def text_hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


@dataclass
class HeldOut:
    texts: list[str]
    places: set[Position] = field(default_factory=set)  # at which training meets them
    groups: set[str] = field(default_factory=set)
    cuts: dict[bytes, int] = field(default_factory=dict)  # by a text's hash, where its tail begins
    notes: list[str] = field(default_factory=list)


class Verdict(NamedTuple):
    text: str | None  # what training gets
    reason: str | None = None  # why that is nothing, unless this is the validation document itself


@dataclass(frozen=True)
class Screen:
    places: set[Position]  # of this source's validation documents; the rest covers every source's
    hashes: set[bytes]
    groups: set[str]
    cuts: dict[bytes, int]
    test: UnseenText

    def judge(self, document: Document) -> Verdict:
        text = document.text
        if reason := flaw(text):
            return Verdict(None, reason)
        if self.test.holds(document):
            return Verdict(None, "in the test split")
        if document.place in self.places:
            return Verdict(None)
        own_hash = text_hash(text)
        if own_hash in self.hashes:
            return Verdict(None, "copy of a validation document")
        if document.group in self.groups:
            return Verdict(None, "in a held-out group")
        return Verdict(tidy(text[: self.cuts[own_hash]]) if own_hash in self.cuts else text)


def sample_bytes(source: TextSource, options: Source) -> int:
    """A stream is read no further than a given `val_tokens` needs."""
    least = 2**20 if source.is_streamed and options.val_tokens else SAMPLE_BYTES
    return max(least, 2 * MAX_BYTES_PER_TOKEN * (options.val_tokens or 0))


def take_given(source: TextSource, options: Source, test: UnseenText) -> HeldOut:
    """Take the validation documents from files or a split of their own."""
    size = 2 * MAX_BYTES_PER_TOKEN * options.val_tokens if options.val_tokens else SAMPLE_BYTES
    sample = source.front(max(size, SAMPLE_BYTES * (not source.is_streamed)))
    if not sample.documents:
        raise SatlabError("The validation set has no text. Check data.val_path or data.val_split.")
    if shared := sum(map(test.holds, sample.documents)):
        raise SatlabError(
            f"The validation set shares {counted(shared, 'document')} with data.test_path, or "
            "with its groups. Tuning sees the validation set, so keep the two apart."
        )
    groups = {document.group for document in sample.documents if document.group is not None}
    held_out = HeldOut([document.text for document in sample.documents], groups=groups)
    if not sample.is_whole and not options.val_tokens:
        held_out.notes.append(
            f"Validation is the first {size / 1e6:.0f} MB of its text. data.val_tokens sets more."
        )
    return held_out


def hold_out(
    sample: Sample, options: Source, tokenizer: Tokenizer | None, is_shuffled: bool
) -> HeldOut:
    """Whole documents or groups, in the order of their hashes, until there is enough text."""
    units = _units(sample.documents, is_shuffled)
    sizes = [sum(len(document.text.encode()) for document in unit) for unit in units]
    total = sum(sizes)
    if not total:
        raise SatlabError("Too little data: the source has no document with any text.")
    wanted = DEFAULT_SHARE * total if sample.is_whole else DEFAULT_BYTES
    if options.val_tokens:
        rate = _bytes_per_token((unit[0].text for unit in units), tokenizer)
        wanted = options.val_tokens * rate
        if wanted > total / 2 and sample.is_whole:
            raise SatlabError(
                f"Too little data for data.val_tokens={options.val_tokens}: it would reserve over "
                f"half of the corpus. Use at most {int(total / 2 / rate)}."
            )
    largest = total / 2 if options.group_by else min(total / 2, max(wanted, DEFAULT_BYTES))
    chosen, size = [], 0
    for unit, unit_size in zip(units, sizes, strict=True):
        if size < wanted and unit_size <= largest:
            chosen += unit
            size += unit_size
    if options.group_by and not chosen:
        raise SatlabError(
            f"data.group_by={options.group_by} has one value in all of the first "
            f"{total:,} bytes, so no group can be held out. Choose a finer column."
        )
    if size < wanted and not options.group_by:
        return _tail(units[sizes.index(max(sizes))][0].text, wanted / max(sizes))
    return HeldOut(
        [document.text for document in chosen],
        {document.place for document in chosen},
        {document.group for document in chosen if document.group is not None},
    )


def _units(documents: Sequence[Document], is_shuffled: bool) -> list[list[Document]]:
    """Each group, or each document without one. Of equal texts, only the first."""
    units: dict[bytes, list[Document]] = {}
    seen = set()
    for document in documents:
        if (own_hash := text_hash(document.text)) not in seen:
            seen.add(own_hash)
            key = own_hash if document.group is None else text_hash(ascii(document.group))
            units.setdefault(key, []).append(document)
    return [units[key] for key in (units if is_shuffled else sorted(units))]


def _bytes_per_token(texts: Iterable[str], tokenizer: Tokenizer | None) -> float:
    if tokenizer is None:
        return MAX_BYTES_PER_TOKEN
    starts = [text[:4096] for text, _ in zip(texts, range(256), strict=False)]
    tokens = sum(len(ids) + 1 for ids in tokenizer.encode(starts))
    return RATE_MARGIN * sum(len(text.encode()) for text in starts) / tokens


def _tail(text: str, share: float) -> HeldOut:
    """The fallback for a corpus whose documents are all too large to hold out whole."""
    length = int(min(share, 0.5) * len(text)) + 1
    cut = break_near(text, max(1, len(text) - length - length // 4), len(text) - length)
    if flaw(text[:cut]) or flaw(text[cut:]):
        raise SatlabError("Too little data: training and validation each need some text.")
    note = "No document is small enough to hold out whole, so validation is the end of the largest."
    return HeldOut([tidy(text[cut:])], cuts={text_hash(text): cut}, notes=[note])
