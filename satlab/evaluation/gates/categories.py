"""A token's category, from its text and the text before it."""

from collections.abc import Sequence

from satlab.data.tokenizers.base import Tokenizer
from satlab.data.tokenizers.stream import TextStream

CATEGORIES = (
    "word start", "capitalised", "word piece", "number", "punctuation", "white space",
    "separator", "other",
)  # fmt: skip


def spellings(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """Each token's text. A character that spans several tokens goes to the last of them."""
    stream = TextStream(tokenizer)
    texts = [stream.add(token) for token in tokens]
    return [*texts[:-1], texts[-1] + stream.flush()]


def categorise(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    categories, before = [], ""
    for token, text in zip(tokens, spellings(tokenizer, tokens), strict=True):
        is_separator = token == tokenizer.separator
        categories.append("separator" if is_separator else _category(text, before))
        before = text or before
    return categories


def _category(text: str, before: str) -> str:
    if text.isspace():
        return "white space"
    if not text or "\N{REPLACEMENT CHARACTER}" in text:
        return "other"
    if letter := next(filter(str.isalpha, text), None):
        if text[0].isalpha() and before[-1:].isalpha():
            return "word piece"
        return "capitalised" if letter.isupper() else "word start"
    return "number" if any(map(str.isdigit, text)) else "punctuation"
