"""Fill a corpus's folder: split every source, then settle the tokenizer, then tokenize.

The sources of a mixture are built together, since none may train on another's validation text.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from satlab.data.holdout import Screen, text_hash
from satlab.data.manifest import MANIFEST_FILE, Manifest, PreparedSource
from satlab.data.parallel import usable_cores
from satlab.data.text_job import TextJob
from satlab.data.token_job import TokenJob
from satlab.data.tokenizers.base import Tokenizer
from satlab.data.tokenizers.obtain import identify, train_bpe
from satlab.data.tokenizers.stored import TOKENIZER_FILE, load_tokenizer, save_tokenizer
from satlab.data.unseen import UnseenText, read_test_split
from satlab.errors import SatlabError, about_source
from satlab.files import write_json
from satlab.spec.config import RunConfig


def build(folder: Path, config: RunConfig, tokenizer: Tokenizer | None) -> None:
    """Goes on from what an earlier attempt left in `folder`. Without a tokenizer, trains one."""
    data = config.data
    if (folder / TOKENIZER_FILE).exists() and tokenizer:
        tokenizer = load_tokenizer(folder, "Run the command again.")  # the Hub's may have moved on
    test = read_test_split(data)
    texts: dict[str, TextJob] = {}
    tokens: dict[str, TokenJob] = {}
    for name, options in data.resolved_sources().items():
        with about_source(name, data.name):
            if options.name == "tokens" and tokenizer:
                tokens[name] = TokenJob(options, tokenizer)
                if test.texts and set(test.texts) & set(tokens[name].val_texts()):
                    raise SatlabError(
                        "The validation tokens hold a document of data.test_path. Tuning sees "
                        "those, so keep the two apart."
                    )
            else:
                prefix = f"{name}-" if data.name == "mix" else ""
                texts[name] = TextJob(options, folder, prefix, tokenizer, test)

    held_out = [text for job in texts.values() for text in job.held_out.texts]
    hashes = set(map(text_hash, held_out))
    if texts:
        hashes.update(text_hash(text) for job in tokens.values() for text in job.val_texts())
    screens = _screens(texts, hashes, test)

    def training_sample() -> Iterator[str]:
        for name, job in texts.items():
            with about_source(name, data.name):
                yield from job.training_sample(screens[name])

    tokenizer = tokenizer or train_bpe(list(training_sample()), config.tokenizer.vocab_size)
    save_tokenizer(tokenizer, folder)

    workers = data.workers or usable_cores()
    documents = tokenizer.encode([*held_out, *test.texts]) if tokens else []
    documents += [ids for job in tokens.values() for ids in job.val_documents]
    prepared: dict[str, PreparedSource] = {}
    for name in data.weights:
        with about_source(name, data.name):
            if name in tokens:
                prepared[name] = tokens[name].run(name, documents, workers)
            else:
                prepared[name] = texts[name].run(name, tokenizer, screens[name], workers)
    manifest = Manifest(
        vocab_size=tokenizer.vocab_size,
        tokenizer_sha256=tokenizer.sha256,
        tokenizer_identity=identify(config.tokenizer),
        sources=prepared,
        test_fingerprint=test.fingerprint if test.texts else None,
    )
    write_json(folder / MANIFEST_FILE, manifest.model_dump(exclude_none=False))
    for job in texts.values():
        job.progress_file.unlink()
    for stray in folder.glob("*.partial"):  # of a write that a kill cut short
        stray.unlink()


def _screens(jobs: dict[str, TextJob], hashes: set[bytes], test: UnseenText) -> dict[str, Screen]:
    groups: defaultdict[str | None, set[str]] = defaultdict(set)  # by column
    cuts: dict[bytes, int] = {}
    for job in jobs.values():
        groups[job.options.group_by] |= job.held_out.groups
        cuts |= {key: min(at, cuts.get(key, at)) for key, at in job.held_out.cuts.items()}
    return {
        name: Screen(job.held_out.places, hashes, groups[job.options.group_by], cuts, test)
        for name, job in jobs.items()
    }
