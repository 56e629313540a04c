"""`satlab prepare` beside tiktoken's batch encoder, on a corpus and on ten times as much.

python benchmarks/prepare.py FOLDER    # of .jsonl.gz files with a `text` column
python benchmarks/prepare.py FOLDER --against PYTHON    # beside the satlab of another environment
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from satlab.data.parallel import usable_cores

SCALE = 10


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def texts_in(path: Path) -> Iterator[str]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        yield from (json.loads(line)["text"] for line in lines)


def enlarge(folder: Path, target: Path) -> Path:
    """Each copy of a text has its words in another order, or held-out text would be cut out."""
    target.mkdir()
    for path in folder.glob("*.jsonl.gz"):
        texts = [text.split(" ") for text in texts_in(path)]
        for copy in range(SCALE):
            dealt = (chain(*(words[at :: copy + 1] for at in range(copy + 1))) for words in texts)
            rows = (json.dumps({"text": " ".join(words)}) + "\n" for words in dealt)
            content = gzip.compress("".join(rows).encode(), compresslevel=1)
            (target / f"{copy}-{path.name}").write_bytes(content)
    return target


def time_tiktoken(folder: Path) -> tuple[float, int]:
    """Seconds in `encode_ordinary_batch` alone, on texts that are in memory, and the tokens."""
    from satlab.data.tokenizers.obtain import fixed_tokenizer
    from satlab.data.tokenizers.ranked import RankedTokenizer
    from satlab.spec.config import Tokenizer

    gpt2 = fixed_tokenizer(Tokenizer.model_validate({"name": "gpt2"}))
    assert isinstance(gpt2, RankedTokenizer)
    encoding, seconds, tokens = gpt2.encoding, 0.0, 0
    texts = [text for path in sorted(folder.glob("*.jsonl.gz")) for text in texts_in(path)]
    for start in range(0, len(texts), 1024):
        began = time.perf_counter()
        ids = encoding.encode_ordinary_batch(
            texts[start : start + 1024], num_threads=usable_cores()
        )
        seconds += time.perf_counter() - began
        tokens += sum(map(len, ids))
        del ids
    return seconds, tokens


def time_satlab(folder: Path, tokenizer: str = "gpt2", python: str = sys.executable) -> Cost:
    """The whole command, from the start of Python."""
    with tempfile.TemporaryDirectory() as scratch:
        options = [f"data.path={folder.absolute()}", f"tokenizer={tokenizer}", "cache_dir=cache"]
        command = [python, "-m", "satlab", "prepare", "data=files", *options]
        began = time.perf_counter()
        # In a checkout, the other Python would import this satlab.
        job = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=scratch)
        _, status, usage = os.wait4(job.pid, 0)
        seconds = time.perf_counter() - began
    if status:
        sys.exit("satlab prepare failed.")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak)


def beside_tiktoken(corpora: dict[str, Path], rounds: int) -> str:
    rows = []
    for name, folder in corpora.items():
        timings = []
        for _ in range(rounds):
            # Apart, since a child's peak memory starts at its parent's.
            with ProcessPoolExecutor(1) as pool:
                theirs, tokens = pool.submit(time_tiktoken, folder).result()
            cost = time_satlab(folder)
            timings.append((theirs, cost.seconds, cost.peak_mb))
        theirs, ours, peak = map(statistics.median, zip(*timings, strict=True))
        shares = sorted(timing[0] / timing[1] for timing in timings)
        share = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
        rows.append([name, tokens / 1e6, theirs, ours, share, round(peak)])
    headers = ["Corpus", "M tokens", "tiktoken, s", "`prepare`, s", "Share of its speed", "Peak MB"]
    return tabulate(rows, headers, tablefmt="github", floatfmt=".1f")


def beside_other(corpora: dict[str, Path], rounds: int, python: str, tokenizers: list[str]) -> str:
    rows = []
    for (name, folder), tokenizer in product(corpora.items(), tokenizers):
        pairs = [
            (time_satlab(folder, tokenizer, python), time_satlab(folder, tokenizer))
            for _ in range(rounds)
        ]
        theirs, ours = (
            map(statistics.median, zip(*side, strict=True)) for side in zip(*pairs, strict=True)
        )
        changes = [
            f"{before:.1f} to {after:.1f} ({after / before - 1:+.0%})"
            for before, after in zip(theirs, ours, strict=True)
        ]
        rows.append([name, tokenizer, *changes])
    headers = ["Corpus", "Tokenizer", "Seconds", "CPU seconds", "Peak MB"]
    return tabulate(rows, headers, tablefmt="github")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="PYTHON", type=os.path.abspath)
    parser.add_argument("--tokenizers", nargs="+", default=["bytes", "bpe", "gpt2"])
    arguments = parser.parse_args()
    print(f"{usable_cores()} cores\n")
    with tempfile.TemporaryDirectory() as scratch:
        larger = enlarge(arguments.folder, Path(scratch, "larger"))
        corpora = {"1x": arguments.folder, f"{SCALE}x": larger}
        if arguments.against:
            print(beside_other(corpora, arguments.rounds, arguments.against, arguments.tokenizers))
        else:
            print(beside_tiktoken(corpora, arguments.rounds))


if __name__ == "__main__":
    main()
