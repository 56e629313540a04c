"""Word tokens, from which a sentence can be put together again as it was written."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

PAD, START, END, UNKNOWN = range(4)
# Unknown is written as a sign that no reference has, so BLEU never takes it for a match.
SPECIALS = ("<pad>", "<start>", "<end>", " \ufffd")


def split_words(sentence: str) -> list[str]:
    """Split a sentence into words and single signs, each with the space before it."""
    return re.findall(r" ?(?:\w+|\S)", f" {sentence}")


def slots_needed(sentence: str) -> int:
    return len(split_words(sentence)) + 1


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._ids = {word: number for number, word in enumerate(words)}

    @classmethod
    def learn(cls, sentences: Iterable[str], min_count: int) -> "Vocabulary":
        counts = Counter(word for sentence in sentences for word in split_words(sentence))
        kept = (word for word, n in counts.items() if n >= min_count and word not in SPECIALS)
        return cls([*SPECIALS, *sorted(kept)])

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, sentence: str) -> list[int]:
        return [*(self._ids.get(word, UNKNOWN) for word in split_words(sentence)), END]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.words[number] for number in ids if number > END).strip()
