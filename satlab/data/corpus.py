"""Prepared data: a folder of shards with their tokenizer and manifest."""

from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from satlab.data.manifest import Manifest
from satlab.data.shards import TokenStream, remedy_for
from satlab.data.tokenizers.base import Tokenizer
from satlab.data.tokenizers.stored import TOKENIZER_FILE, load_tokenizer
from satlab.errors import SatlabError
from satlab.files import digest

MAX_DECODED_TOKENS = 2**25


class OpenSource(NamedTuple):
    name: str
    weight: Fraction
    train: TokenStream
    val: TokenStream


class Corpus:
    def __init__(self, folder: Path, weights: Mapping[str, Fraction]) -> None:
        """The weights are no part of the folder, so mixtures of the same sources share it."""
        self.folder, self.manifest = folder, Manifest.read(folder)
        if set(weights) != set(self.manifest.sources):
            raise SatlabError(f"{folder} holds other sources than it should. {remedy_for(folder)}")
        self.fingerprint = self.manifest.fingerprint(weights, "train", "val")
        self.val_fingerprint = self.manifest.fingerprint(weights, "val")
        self.sources = []
        for name, weight in weights.items():
            prepared = self.manifest.sources[name]
            train, val = (
                TokenStream(folder, split, self.manifest.vocab_size)
                for split in (prepared.train, prepared.val)
            )
            train.verify()
            val.verify()
            self.sources.append(OpenSource(name, weight, train, val))

    @property
    def val_tokens(self) -> int:
        return sum(len(source.val) for source in self.sources)

    def val_text_fingerprint(self) -> str | None:
        """Hash the validation text, so that runs with other tokenizers can be compared.

        A mixture has no such hash, since its weights are shares of one tokenizer's tokens.
        """
        if len(self.sources) > 1 or self.val_tokens > MAX_DECODED_TOKENS:
            return None
        tokens = self.sources[0].val.read(0, self.val_tokens)
        documents = np.split(tokens, np.flatnonzero(tokens == self.tokenizer.separator))
        return digest(
            [self.tokenizer.decode(ids[ids != self.tokenizer.separator]) for ids in documents]
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return checked_tokenizer(self.folder, self.manifest)


def checked_tokenizer(folder: Path, manifest: Manifest) -> Tokenizer:
    tokenizer = load_tokenizer(folder, remedy_for(folder))
    if tokenizer.sha256 != manifest.tokenizer_sha256:
        raise SatlabError(
            f"{folder / TOKENIZER_FILE} is not the tokenizer that made these tokens. "
            f"{remedy_for(folder)}"
        )
    return tokenizer
