"""Data in format 1, which was prepared without a search for held-out text inside documents."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from satlab.data.cache import identify_sources, named_folder
from satlab.data.corpus import Corpus
from satlab.data.excision import without_spaces
from satlab.data.shards import TokenStream
from satlab.data.sources.files import file_format, list_files
from satlab.data.sources.token_files import describe_shard
from satlab.data.stretches import SHORTEST_BYTES, HeldOutIndex
from satlab.data.token_copies import index_tokens, sample_tokens
from satlab.data.token_job import BLOCK_TOKENS, MARGIN_TOKENS, split_documents
from satlab.data.tokenizers.base import Tokens
from satlab.data.tokenizers.obtain import identify
from satlab.data.unseen import read_test_split
from satlab.errors import SatlabError
from satlab.files import digest, read_json, write_json
from satlab.spec.config import RunConfig, Source

# A study keeps such data if at most this share of its held-out text is trained on. Training on
# all of it has lowered a validation loss by 0.25 nats, so this should lower it by about 0.01.
TOLERATED_LEAK = 0.05


def released_corpus(config: RunConfig) -> Corpus | None:
    """The cached format-1 corpus of this config and its unchanged files, unless it was misread."""
    with suppress(SatlabError):  # Preparing says what is wrong with a source.
        known, sources = identify_sources(config), config.data.resolved_sources()
        for name, source in sources.items():
            if source.name in ("tokens", "hf") or _has_tables(source):
                known[name]["rules"] = 2  # Format 1 had this in the key of such a source.
        folder = named_folder(config, 1, known, identify(config.tokenizer))
        if folder.exists():
            corpus = Corpus(folder, config.data.weights)
            if all(_was_read_rightly(corpus, name, source) for name, source in sources.items()):
                return corpus
    return None


def _has_tables(source: Source) -> bool:
    listings = filter(None, list_files(source)) if source.name == "files" else ()
    paths = [path for listing in listings for path in listing.paths]
    return any(file_format(path, source) in ("csv", "tsv") for path in paths)


def _was_read_rightly(corpus: Corpus, name: str, source: Source) -> bool:
    prepared, vocab_size = corpus.manifest.sources[name], corpus.manifest.vocab_size
    return source.name != "tokens" or all(
        shard == describe_shard(Path(shard.file), source, vocab_size)
        for shard in [*prepared.train.shards, *prepared.val.shards]
    )


def leaked_share(corpus: Corpus, config: RunConfig) -> float:
    """The share of the validation text that training has too, or of the test text if that is more.

    It is remembered beside the corpus's folder, where the cache can be written to.
    """
    memo, measured = corpus.folder.with_suffix(".json"), digest(corpus.manifest.model_dump())
    with suppress(SatlabError, OSError, KeyError):
        if (known := read_json(memo, 1, ""))["manifest"] == measured:
            return float(known["leaked_share"])
    share = _measure(corpus, config)
    with suppress(OSError):
        if not memo.exists():
            write_json(memo, {"format": 1, "manifest": measured, "leaked_share": share})
    return share


def _measure(corpus: Corpus, config: RunConfig) -> float:
    tokenizer = corpus.tokenizer
    val = [
        ids
        for source in corpus.sources
        for ids in split_documents(
            source.val.read_as_stored(0, len(source.val)), tokenizer.separator
        )
    ]
    documents = [*val, *tokenizer.encode(read_test_split(config.data).texts)]
    samples = [sample_tokens(source.train, len(source.train)) for source in corpus.sources]

    def as_text(ids: Tokens) -> Tokens:
        return without_spaces(tokenizer.decode(ids[ids != tokenizer.separator]).encode())

    # Each kind of source is searched as `prepare` would search it.
    if all(source.name == "tokens" for source in config.data.resolved_sources().values()):
        index = index_tokens(documents, tokenizer, samples)
        lengths = [len(ids) + 1 for ids in documents]
        searched: Callable[[Tokens], Tokens] = np.asarray
    else:
        texts, searched = list(map(as_text, documents)), as_text
        index = HeldOutIndex(texts, SHORTEST_BYTES, [list(map(as_text, own)) for own in samples])
        lengths = list(map(len, texts))
    is_leaked = np.zeros(sum(lengths), bool)
    for source in corpus.sources:
        for block in _blocks(source.train):
            for start, stop, held_start in index.find(searched(block)):
                is_leaked[held_start : held_start + stop - start] = True
    splits = np.split(is_leaked, [sum(lengths[: len(val)])])
    return max(float(split.sum() / max(1, len(split))) for split in splits)


def _blocks(stream: TokenStream) -> Iterator[Tokens]:
    for start in range(0, len(stream), BLOCK_TOKENS):
        yield stream.read_as_stored(start, start + BLOCK_TOKENS + MARGIN_TOKENS)
