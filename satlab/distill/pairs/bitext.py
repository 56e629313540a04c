"""Prepared sentence pairs: split, filtered by length, and kept in the cache as one JSON file."""

from collections.abc import Container
from functools import cached_property, lru_cache
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, ValidationError

from satlab.data.cache import data_cache
from satlab.data.migrate import TOLERATED_LEAK
from satlab.distill.pairs.sources import Pair, RawPairs, read_pairs
from satlab.distill.pairs.words import Vocabulary, slots_needed
from satlab.distill.spec.config import Pairs
from satlab.errors import SatlabError
from satlab.files import digest, read_json, write_json

PAIRS_FORMAT = 2
HELD_OUT_SHARE, MAX_HELD_OUT = 0.05, 1000
NAMES = {"train": "training", "val": "validation", "test": "test"}
REMEDY = "Delete it, and run the command again."


class Split(BaseModel):
    pairs: list[Pair]
    too_long: list[Pair]
    empty: int  # pairs that lack a side
    is_held_out: bool
    copies: int = 0  # pairs whose source sentence a later split has too

    def __str__(self) -> str:
        text = f"{len(self.pairs):,} pairs"
        if self.is_held_out:
            text += ", held out from training"
        if self.too_long:
            text += f"; {len(self.too_long):,} over the length limit left out"
        if self.empty:
            text += f"; {self.empty:,} with an empty side left out"
        if self.copies:
            text += f"; {self.copies:,} with a held-out sentence left out"
        return text


class Bitext(BaseModel):
    format: int = PAIRS_FORMAT
    origin: str
    max_length: int
    train: Split
    val: Split
    test: Split
    source_words: list[str]
    target_words: list[str]

    @cached_property
    def source(self) -> Vocabulary:
        return Vocabulary(self.source_words)

    @cached_property
    def target(self) -> Vocabulary:
        return Vocabulary(self.target_words)

    @cached_property
    def fingerprint(self) -> str:
        """The hash leaves out the test pairs, so a test of other sentences needs no new teacher."""
        return digest([self.train.pairs, self.val.pairs, self.source_words, self.target_words])[:16]

    def summary(self) -> list[str]:
        return [
            f"Data: {self.origin}.",
            f"The length limit is {self.max_length} tokens. The vocabularies have "
            f"{len(self.source):,} and {len(self.target):,} words.",
            *(f"{name.capitalize()}: {getattr(self, key)}." for key, name in NAMES.items()),
        ]


def prepare_pairs(options: Pairs, cache_dir: str | None, in_study: Container[str] = ()) -> Path:
    """Returns the cached file. Local pairs are read each time, and the Hub's are found by config.

    `in_study` has the fingerprints of a study's runs, which keep pairs of format 1 if they can.
    """
    is_remote = options.name == "iwslt2017" or (
        options.name == "hf" and not Path(str(options.path)).is_dir()
    )
    raw = None if is_remote else read_pairs(options)
    known = options.model_dump(exclude_defaults=True), raw
    released, path = (
        data_cache(cache_dir).absolute() / f"pairs-{digest([version, *known])[:16]}.json"
        for version in (1, PAIRS_FORMAT)
    )
    if released.exists() and (bitext := load_bitext(released)).fingerprint in in_study:
        seen = {source for source, _ in bitext.train.pairs}
        shares = (fmean(pair[0] in seen for pair in own.pairs) for own in (bitext.val, bitext.test))
        if max(shares) <= TOLERATED_LEAK:
            return released
    if not path.exists():
        bitext = _build(raw or read_pairs(options), options)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, bitext.model_dump())
    return path


@lru_cache(maxsize=4)
def load_bitext(path: Path) -> Bitext:
    try:
        return Bitext.model_validate(read_json(path, PAIRS_FORMAT, REMEDY))
    except ValidationError:
        raise SatlabError(f"{path} is damaged. {REMEDY}") from None


def _build(raw: RawPairs, options: Pairs) -> Bitext:
    given = dict(raw.splits)
    # By the source's hash, so that copies of a sentence stay on one side.
    sources = sorted({source for source, target in given["train"] if source and target}, key=digest)
    size = min(MAX_HELD_OUT, max(1, round(HELD_OUT_SHARE * len(sources))))
    for number, key in enumerate(("val", "test")):
        if key not in given:
            held = set(sources[number * size : (number + 1) * size])
            given[key] = [pair for pair in given["train"] if pair[0] in held]
            given["train"] = [pair for pair in given["train"] if pair[0] not in held]
    splits: dict[str, Split] = {}
    # Training must not see what validation or the test scores, nor tuning what the test scores.
    for key in reversed(NAMES):
        held = {source for later in splits.values() for source, _ in later.pairs}
        split = Split(pairs=[], too_long=[], empty=0, is_held_out=key not in raw.splits)
        for pair in given[key]:
            if not all(pair):
                split.empty += 1
            elif max(map(slots_needed, pair)) > options.max_length:
                split.too_long.append(pair)
            elif pair[0] in held:
                split.copies += 1
            else:
                split.pairs.append(pair)
        splits[key] = split
    for key, name in NAMES.items():
        if not splits[key].pairs:
            raise SatlabError(
                f"No {name} pair is left of {raw.origin} ({splits[key]}). "
                "Give more lines, keep the splits apart, or raise pairs.max_length."
            )
    source, target = (
        Vocabulary.learn(side, options.min_count)
        for side in zip(*splits["train"].pairs, strict=True)
    )
    return Bitext(
        origin=raw.origin,
        max_length=options.max_length,
        train=splits["train"],
        val=splits["val"],
        test=splits["test"],
        source_words=source.words,
        target_words=target.words,
    )
