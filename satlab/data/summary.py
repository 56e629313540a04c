"""What preparing a corpus prints."""

import sys
from typing import NoReturn

from tabulate import tabulate
from tqdm import tqdm

from satlab.data.corpus import Corpus
from satlab.data.manifest import Tally

SECONDS_BETWEEN_LINES = 15


def progress_bar(name: str, done: int, total: int | None) -> "tqdm[NoReturn]":
    """In a log, the bar is drawn rarely, and not at all for a short job."""
    interval = 0.2 if sys.stderr.isatty() else SECONDS_BETWEEN_LINES
    return tqdm(
        desc=name,
        initial=done,
        total=total,
        unit=" tokens",
        unit_scale=True,
        leave=False,
        mininterval=interval,
        maxinterval=4 * interval,
        delay=interval,
    )


def summary(corpus: Corpus) -> str:
    lines = []
    for source in corpus.sources:
        prepared = corpus.manifest.sources[source.name]
        share = f", {float(source.weight):.1%} of training" if len(corpus.sources) > 1 else ""
        tallies = {"training": prepared.train_tally, "validation": prepared.val_tally}
        table = tabulate(
            [[split, *_figures(tally)] for split, tally in tallies.items()],
            ["", "documents", "tokens", "bytes per token"],
            tablefmt="plain",
            disable_numparse=True,
            colalign=("left", "right", "right", "right"),
        )
        skipped = [
            f"{documents:,} x {reason}"
            for tally in tallies.values()
            for reason, documents in tally.skipped.items()
        ]
        cuts = [_cut(split, tally) for split, tally in tallies.items() if tally.cut]
        details = [
            *table.splitlines(),
            *([f"Skipped: {'; '.join(skipped)}."] if skipped else []),
            *(cuts if skipped or cuts else ["No document was skipped."]),
            *(f"Note: {note}" for note in prepared.notes),
        ]
        lines += [f"{source.name}{share}: {prepared.origin}", *(f"  {line}" for line in details)]
    if corpus.manifest.test_fingerprint:
        lines.append("The test split is kept out of both. `satlab eval` scores it.")
    lines.append(
        f"Vocabulary {corpus.manifest.vocab_size:,}, fingerprint {corpus.fingerprint}, "
        f"in {corpus.folder}"
    )
    return "\n".join(lines)


def _cut(split: str, tally: Tally) -> str:
    unit, kept = "bytes", tally.text_bytes
    if kept is None:
        unit, kept = "tokens", tally.tokens
    return (
        f"Cut out of {split}: {tally.cut:,} {unit} ({tally.cut / (tally.cut + kept):.2%}) of "
        "held-out text that stood inside its documents."
    )


def _figures(tally: Tally) -> list[str]:
    rate = "not counted" if tally.text_bytes is None else f"{tally.text_bytes / tally.tokens:.2f}"
    return [f"{tally.documents:,}", f"{tally.tokens:,}", rate]


def repeats(corpus: Corpus, budget_tokens: int) -> list[str]:
    """A note for each source that a run of this length goes through more than once."""
    notes = []
    for name, weight, train, _ in corpus.sources:
        if (epochs := float(budget_tokens * weight / len(train))) > 1:
            of_source = f" of {name}" if len(corpus.sources) > 1 else ""
            notes.append(
                f"a budget of {budget_tokens:,} tokens goes through the {len(train):,} "
                f"training tokens{of_source} {epochs:,.2f} times."
            )
    return notes
