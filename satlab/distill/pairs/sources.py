"""Read sentence pairs: generated, from line-aligned files, or through `datasets`."""

import random
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from satlab.data.sources.opening import open_bytes
from satlab.data.sources.streamed import read_hub_rows
from satlab.distill.spec.config import Pairs
from satlab.errors import SatlabError, suggest

GENERATED_PAIRS = 20_000
GENERATED_WORDS = [consonant + vowel for consonant in "bdkmst" for vowel in "aeiou"]
IWSLT = "IWSLT/iwslt2017"

Pair = tuple[str, str]


class RawPairs(NamedTuple):
    origin: str  # in words
    splits: dict[str, list[Pair]]  # train, and any of val and test


def read_pairs(options: Pairs) -> RawPairs:
    if options.name == "generated":
        return _generate(options.max_length)
    return _read_files(options) if options.name == "files" else _read_hub(options)


def _tidy(sentence: str) -> str:
    """Tabs, U+2028 and the like are spaces, and never the end of a line."""
    return " ".join(unicodedata.normalize("NFC", sentence).replace("\ufeff", "").split())


def _generate(max_length: int) -> RawPairs:
    draws, most, pairs = random.Random(0), max(1, (max_length - 2) // 2), []
    for _ in range(GENERATED_PAIRS):
        left, right = (
            " ".join(draws.choices(GENERATED_WORDS, k=draws.randint(1, most))) for _ in range(2)
        )
        pairs.append((f"{left}, {right}", f"{right}, {left}"))
    origin = "a generated task, not a language: the two sides of a comma change places"
    return RawPairs(origin, {"train": pairs})


def _read_files(options: Pairs) -> RawPairs:
    named = {
        "train": (options.source, options.target),
        "val": (options.val_source, options.val_target),
        "test": (options.test_source, options.test_target),
    }
    paths = {split: (Path(a), Path(b)) for split, (a, b) in named.items() if a and b}
    origin = " to ".join(path.name for path in paths["train"])
    if "test" in paths:
        origin += f", tested on {paths['test'][1].name}"
    return RawPairs(origin, {key: _aligned(*own, options.encoding) for key, own in paths.items()})


def _aligned(source: Path, target: Path, encoding: str) -> list[Pair]:
    left, right = _lines(source, encoding), _lines(target, encoding)
    used = [
        max((n for n, line in enumerate(own, start=1) if line), default=0) for own in (left, right)
    ]
    if len(left) != len(right) and used[0] != used[1]:  # trailing blank lines shift nothing
        raise SatlabError(
            f"{source} has {len(left):,} lines, and {target} has {len(right):,}. Line n of one "
            "must translate line n of the other, so find the missing or extra lines."
        )
    return list(zip(left[: max(used)], right[: max(used)], strict=True))


def _lines(path: Path, encoding: str) -> list[str]:
    remedy = "Set pairs.encoding to the file's, such as cp1252 or utf-16."
    with open_bytes(path) as file:
        content = file.read()
    try:
        text = content.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise SatlabError(f"{path} is not text in {encoding} ({error}). {remedy}") from None
    if "\0" in text:
        raise SatlabError(f"{path} holds NUL characters, so it is not text in {encoding}. {remedy}")
    if "\r" in text and "\n" not in text:
        raise SatlabError(f"{path} ends its lines with CR alone. Save it with LF or CRLF.")
    return list(map(_tidy, text.removesuffix("\n").split("\n"))) if text else []


def _read_hub(options: Pairs) -> RawPairs:
    path, folder, languages = str(options.path), options.folder, [options.source, options.target]
    if options.direction:
        path, folder = IWSLT, f"iwslt2017-{options.direction}"
        languages = [*options.direction.split("-")]
    named = {"train": options.split, "val": options.val_split, "test": options.test_split}
    splits, commit = {}, None
    for key, split in named.items():
        if split:
            revision = commit or options.revision
            rows, commit = read_hub_rows(path, options.subset, folder, split, revision)
            splits[key] = [(_side(row, languages[0]), _side(row, languages[1])) for row in rows]
    name = " ".join(filter(None, [path, options.subset, folder]))
    return RawPairs(
        f"{name}, {languages[0]} to {languages[1]}" + (f", revision {commit}" if commit else ""),
        splits,
    )


def _side(row: dict[str, Any], language: str | None) -> str:
    sides = row["translation"] if isinstance(row.get("translation"), dict) else row
    if language is None or language not in sides:
        raise SatlabError(f"The data set has no {language}. {suggest(str(language), sides)}")
    if not isinstance(text := sides[language], str | None):
        raise SatlabError(f"The data set's {language} holds {type(text).__name__}, and not text.")
    return _tidy(text or "")
