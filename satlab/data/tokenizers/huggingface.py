"""Any tokenizer in the format of Hugging Face's `tokenizers`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from satlab.data.tokenizers.base import Tokenizer, Tokens


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, definition: Mapping[str, Any], separator: int) -> None:
        """`definition` is the content of a tokenizer.json."""
        # Each of these would change a document's ids with its length, or by chance.
        self.definition = {**definition, "truncation": None, "padding": None}
        if definition["model"].get("dropout"):
            self.definition["model"] = definition["model"] | {"dropout": None}
        self.backend = tokenizers.Tokenizer.from_str(json.dumps(self.definition))
        self.backend.encode_special_tokens = True
        self.separator = separator
        self.vocab_size = max(self.backend.get_vocab().values()) + 1

    def to_dict(self) -> dict[str, Any]:
        return {"huggingface": self.definition, "separator": self.separator}

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [
            self._around_separator(text) if self.separator in ids else ids
            for text, ids in zip(texts, self._encode(texts), strict=True)
        ]

    def _encode(self, texts: Sequence[str]) -> list[Tokens]:
        encoded = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encoded]

    def _around_separator(self, text: str) -> Tokens:
        """Where the separator is also an ordinary entry, as in T5's, cut inside its spelling."""
        spelling = self.backend.id_to_token(self.separator) or ""
        inside = f"(?<={re.escape(spelling[:1])})(?={re.escape(spelling[1:])})"
        ids = np.concatenate(self._encode(re.split(inside, text)))
        if self.separator in ids:
            raise ValueError(
                f"the separator {spelling} is a token of ordinary text. "
                "Choose a special token with tokenizer.separator"
            )
        return ids

    def decode(self, ids: Tokens) -> str:
        return str(self.backend.decode(ids.tolist(), skip_special_tokens=False))

    def start_tokens(self) -> tuple[int, ...]:
        encoded = self.backend.encode("a")
        return tuple(encoded.ids[: encoded.special_tokens_mask.index(0)])

    def _count_bytes(self) -> list[int]:
        spellings = [self.backend.id_to_token(number) or "" for number in range(self.vocab_size)]
        if '"ByteLevel"' in json.dumps(self.definition["decoder"]):
            lengths = [len(spelling) for spelling in spellings]  # a character for each byte
        else:
            # After another token, since a decoder drops the space that begins a text.
            before = self._encode(["a"])[0].tolist()
            texts = self.backend.decode_batch([[*before, n] for n in range(self.vocab_size)])
            lengths = [
                1 if re.fullmatch("<0x[0-9A-F]{2}>", spelling) else max(0, len(text.encode()) - 1)
                for spelling, text in zip(spellings, texts, strict=True)
            ]
        for number, added in self.backend.get_added_tokens_decoder().items():
            lengths[number] = 0 if added.special else len(added.content.encode())
        lengths[self.separator] = 0
        return lengths
