"""Checkpoints, of tensors and plain values only, keyed by parameter name.

One is a file `step-<n>.pt`, or a folder `step-<n>/` of shards. Each shard holds consecutive rows
of the sharded tensors, and the first holds everything else too.
"""

import re
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from satlab.errors import SatlabError, summarise
from satlab.files import atomic_write, check_format, sync_folder
from satlab.log import log
from satlab.runs.folder import RunFolder
from satlab.runs.record import BaseRecord

CHECKPOINT_FORMAT = 1

Content = dict[str, Any]


class Checkpoint:
    """A checkpoint's files are mapped into memory, so a rank reads only the rows it asks for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shards: list[Content] = [
            torch.load(file, map_location="cpu", weights_only=True, mmap=True)
            for file in _files(path)
        ]
        self.metadata = self.shards[0]
        check_format(path, self.metadata["format"], CHECKPOINT_FORMAT)

    @property
    def step(self) -> int:
        return int(self.metadata["step"])

    def is_whole(self) -> bool:
        found = [(one["step"], one.get("shard", (0, 1))) for one in self.shards]
        return found == [(self.step, (index, len(found))) for index in range(len(found))]

    def tensor(self, *keys: str, rows: range | None = None) -> Tensor:
        """A copy of, say, ("model", "embedding"), or of some of its rows."""
        pieces: list[Any] = self.shards
        for key in keys:
            pieces = [piece[key] for piece in pieces if key in piece]
        return join_rows(pieces, rows)

    def weights(self) -> dict[str, Tensor]:
        return {name: self.tensor("model", name) for name in self.metadata["model"]}

    def check_owner(self, folder: RunFolder, record: BaseRecord) -> None:
        parent = record.extended_from
        inherited = parent.arm_hash if parent and parent.step == self.step else None
        if (
            self.metadata["arm_hash"] not in (record.arm_hash, inherited)
            or self.metadata["seed"] != record.seed
        ):
            raise SatlabError(
                f"The newest checkpoint in {folder.path} is another run's. Remove it."
            )


def join_rows(pieces: list[Tensor], rows: range | None = None) -> Tensor:
    """A copy of the tensor whose consecutive rows the pieces hold, or of some of its rows."""
    if rows is None:
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0].clone()
    wanted, start = [], 0
    for piece in pieces:
        wanted.append(piece[max(0, rows.start - start) : max(0, rows.stop - start)])
        start += len(piece)
    return torch.cat(wanted)


@dataclass
class Draft:
    """A checkpoint that is being written. It counts only once `publish` has given it its name."""

    path: Path
    step: int
    is_abandoned: bool = False  # set from another thread, to end a write early

    @classmethod
    def new(cls, folder: Path, step: int) -> Self:
        """The draft has a name of its own, so that a rank of a killed job cannot write to it."""
        with _explained(folder, step):
            folder.mkdir(exist_ok=True)
            for leftover in folder.glob("*.partial"):
                _delete(leftover)
            path = folder / f"{secrets.token_hex(4)}.partial"
            path.mkdir()
        return cls(path, step)

    def write(self, content: Content, rank: int, shards: int) -> None:
        content = {"format": CHECKPOINT_FORMAT, **content, "shard": (rank, shards)}
        file = self.path / f"shard-{rank:05d}.pt"
        with _explained(self.path.parent, self.step), atomic_write(file) as stream:

            def write_unless_abandoned(data: bytes) -> int:
                if self.is_abandoned:
                    raise InterruptedError("the run was stopped")
                return stream.write(data)

            sink: Any = SimpleNamespace(write=write_unless_abandoned, flush=stream.flush)
            torch.save(content, sink)

    def publish(self, shards: int) -> None:
        """Give the checkpoint its name. The leader calls this once every shard is written."""
        folder, name = self.path.parent, f"step-{self.step:08d}"
        with _explained(folder, self.step):
            for step, damaged in _by_step(folder):
                if step == self.step:
                    _discard(damaged)
            if shards > 1:
                sync_folder(self.path)
                self.path.rename(folder / name)
            else:
                (self.path / "shard-00000.pt").rename(folder / f"{name}.pt")
                self.path.rmdir()
            sync_folder(folder)


def prune(folder: Path, newest: int, keep: int, pinned: int | None) -> None:
    # One from a later step is one that resuming found damaged, and is no reason to drop this.
    usable = [(step, path) for step, path in _by_step(folder) if step <= newest]
    for step, path in usable[keep:]:
        if step != pinned:
            _discard(path)


def load_latest(folder: Path) -> Checkpoint | None:
    """The newest complete checkpoint, or None if none was ever written."""
    paths = [path for _, path in _by_step(folder)]
    for path in paths:
        if checkpoint := _load(path):
            return checkpoint
        log.warning(f"Skipping {path}, which is damaged.")
    if paths:
        raise SatlabError(
            f"Every checkpoint in {folder} is damaged. "
            "Restore one from a backup, or train the run again with fresh=true."
        )
    return None


def saved_steps(folder: Path) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    return sorted({step for step, _ in _by_step(folder)})


def load_step(folder: Path, step: int) -> Checkpoint | None:
    return next((_load(path) for found, path in _by_step(folder) if found == step), None)


@contextmanager
def _explained(folder: Path, step: int) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides it
        if not isinstance(cause, OSError):
            raise
        raise SatlabError(
            f"The checkpoint of step {step} could not be saved in {folder} ({summarise(cause)}). "
            "Earlier ones are kept. Free some space or mend that, and the same command resumes."
        ) from None


def _discard(path: Path) -> None:
    """Renamed first, so that a kill leaves no half of a folder under a checkpoint's name."""
    _delete(path.rename(path.with_name(f"{path.name}.partial")))


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file for as long as it is mapped
    else:
        path.unlink()


def _by_step(folder: Path) -> list[tuple[int, Path]]:
    """Each checkpoint with its step, newest first."""
    names = ((re.fullmatch(r"step-(\d+)(\.pt)?", path.name), path) for path in folder.glob("*"))
    return sorted(((int(name[1]), path) for name, path in names if name), reverse=True)


def _files(path: Path) -> list[Path]:
    return sorted(path.glob("shard-*.pt")) if path.is_dir() else [path]


def _load(path: Path) -> Checkpoint | None:
    try:
        # torch.load does not verify the archive's checksums, and would accept changed weights.
        for file in _files(path):
            with zipfile.ZipFile(file) as archive:
                if archive.testzip():
                    return None
        checkpoint = Checkpoint(path)
        return checkpoint if checkpoint.is_whole() else None
    except (SatlabError, PermissionError, MemoryError):
        raise
    except Exception:  # one wrong bit can upset any of zip's, zlib's and pickle's parsers
        return None
