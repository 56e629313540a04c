"""Choose the validation documents of a source."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from satlab.data.excision import Excision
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
# What is left of a document without its test text has no place at which training meets it. Training
# loses it as a stretch, so it must be long enough to be found as one.
NO_PLACE = Position(-1, -1)
MIN_REMAINDER_CHARS = 1000


def text_hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


@dataclass
class HeldOut:
    texts: list[str]
    places: set[Position] = field(default_factory=set)  # at which training meets them
    groups: set[str] = field(default_factory=set)
    cuts: dict[bytes, int] = field(default_factory=dict)  # by a text's hash, where its tail begins
    notes: list[str] = field(default_factory=list)


def sample_bytes(source: TextSource, options: Source) -> int:
    """A stream is read no further than a given `val_tokens` needs."""
    least = 2**20 if source.is_streamed and options.val_tokens else SAMPLE_BYTES
    return max(least, 2 * MAX_BYTES_PER_TOKEN * (options.val_tokens or 0))


def without_test(documents: Sequence[Document], test: Excision, shortest: int) -> list[Document]:
    """Tuning sees the validation text, so no stretch of the test split may stand in it."""
    remains = test.cut([document.text.encode() for document in documents])
    kept = []
    for number, document in enumerate(documents):
        if number in remains:
            pieces = [piece for piece in remains[number] if len(piece) >= shortest]
            kept += [Document(piece, document.group, NO_PLACE) for piece in pieces]
        else:
            kept.append(document)
    return kept


def take_given(
    source: TextSource, options: Source, test: UnseenText, test_stretches: Excision | None
) -> HeldOut:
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
    if test_stretches:
        kept = [document.text for document in without_test(sample.documents, test_stretches, 1)]
        if not kept:
            raise SatlabError(
                "All of the validation text is in data.test_path too. Tuning sees the validation "
                "set, so keep the two apart."
            )
        if cut_bytes := len("".join(held_out.texts).encode()) - len("".join(kept).encode()):
            held_out.notes.append(f"{cut_bytes:,} bytes of test text were cut out of validation.")
        held_out.texts = kept
    if not sample.is_whole and not options.val_tokens:
        held_out.notes.append(
            f"Validation is the first {size / 1e6:.0f} MB of its text. data.val_tokens sets more."
        )
    return held_out


def hold_out(
    sample: Sample, options: Source, tokenizer: Tokenizer | None, is_shuffled: bool
) -> HeldOut:
    """Hold out whole documents or groups, in the order of their hashes, until there is enough."""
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
        return _tail(units[sizes.index(max(sizes))][0], wanted / max(sizes))
    return HeldOut(
        [document.text for document in chosen],
        {document.place for document in chosen},
        {document.group for document in chosen if document.group is not None},
    )


def _units(documents: Sequence[Document], is_shuffled: bool) -> list[list[Document]]:
    """Gather the documents that are held out together. Of equal texts, only the first counts."""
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


def _tail(document: Document, share: float) -> HeldOut:
    """Hold out a document's end, in a corpus whose documents are all too large to take whole."""
    text = document.text
    if document.place == NO_PLACE:
        share = max(share, MIN_REMAINDER_CHARS / 2 / len(text))
    length = int(min(share, 0.5) * len(text)) + 1
    cut = break_near(text, max(1, len(text) - length - length // 4), len(text) - length)
    if flaw(text[:cut]) or flaw(text[cut:]):
        raise SatlabError("Too little data: training and validation each need some text.")
    note = "No document is small enough to hold out whole, so validation is the end of the largest."
    return HeldOut([tidy(text[cut:])], cuts={text_hash(text): cut}, notes=[note])
