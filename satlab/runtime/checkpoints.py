"""Checkpoints, of tensors and plain values only, keyed by parameter name.

One is a file `step-<n>.pt`, or a folder `step-<n>/` of shards. Each shard holds consecutive rows
of the sharded tensors, and the first holds everything else too. torch's distributed checkpoints
would have pickled metadata and no checksums.
"""

import re
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from satlab.errors import SatlabError, summarise
from satlab.files import atomic_write, check_format, sync_folder
from satlab.log import log
from satlab.outputs import set_aside
from satlab.runs.folder import RunFolder
from satlab.runs.record import BaseRecord

CHECKPOINT_FORMAT = 1
# These match only the very names that satlab gives, since any other is a user's.
STEP_NAME = r"step-(\d{8}|[1-9]\d{8,})(\.pt)?"
SHARD_NAME = r"shard-\d{5}\.pt"
DRAFT_NAME = r"[0-9a-f]{8}\.partial"
HALF_WRITTEN_NAME = r"step-\d{8}\.pt\.\d+\.partial"

Content = dict[str, Any]


class Checkpoint:
    """A checkpoint's files are mapped into memory, so a rank reads only the rows it asks for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shards = [_mapped(file) for file in _files(path)]
        self.metadata = self.shards[0]
        check_format(path, self.metadata["format"], CHECKPOINT_FORMAT)

    @property
    def step(self) -> int:
        return int(self.metadata["step"])

    def is_whole(self) -> bool:
        found = [(shard["step"], shard.get("shard", (0, 1))) for shard in self.shards]
        return found == [(self.step, (index, len(found))) for index in range(len(found))]

    def tensor(self, *keys: str, rows: range | None = None) -> Tensor:
        """Copy the tensor at `keys`, such as ("model", "embedding"), or only some of its rows."""
        pieces: list[Any] = self.shards
        for key in keys:
            pieces = [piece[key] for piece in pieces if key in piece]
        return join_rows(pieces, rows)

    def weights(self) -> dict[str, Tensor]:
        return {name: self.tensor("model", name) for name in self.metadata["model"]}

    def check_owner(self, folder: RunFolder, record: BaseRecord) -> None:
        if not _is_of_run(self.metadata, record):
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
            for leftover in _named(folder, DRAFT_NAME):
                _delete_draft(leftover)
            for leftover in _named(folder, HALF_WRITTEN_NAME):
                leftover.unlink()
            path = _draft_path(folder)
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
        folder = self.path.parent
        target = folder / f"step-{self.step:08d}{'' if shards > 1 else '.pt'}"
        with _explained(folder, self.step):
            for step, earlier in _by_step(folder):
                if step != self.step:
                    continue
                if _is_own(earlier, step):
                    _discard(earlier)
                elif earlier == target or _files(earlier):
                    shelf = set_aside(folder.parent, [f"{folder.name}/{earlier.name}"])
                    log.info(f"Note: moved {earlier} to {shelf}. It is damaged, or not satlab's.")
            if shards > 1:
                sync_folder(self.path)
                self.path.rename(target)
            else:
                (self.path / "shard-00000.pt").rename(target)
                _delete_draft(self.path)
            sync_folder(folder)


def prune(folder: Path, newest: int, keep: int, pinned: int | None) -> None:
    # One from a later step is one that resuming found damaged, and is no reason to drop this.
    usable = [(step, path) for step, path in _by_step(folder) if step <= newest]
    if len(usable) <= keep:
        return
    own = [(step, path) for step, path in usable if _is_own(path, step)]
    for step, path in own[keep:]:
        if step != pinned:
            _discard(path)


def load_latest(folder: Path) -> Checkpoint | None:
    """Load the newest complete checkpoint, or return None if none was ever written."""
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
    loaded = (_load(path) for found, path in _by_step(folder) if found == step)
    return next(filter(None, loaded), None)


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


def _is_of_run(metadata: Content, record: BaseRecord) -> bool:
    parent = record.extended_from
    inherited = parent.arm_hash if parent and parent.step == metadata["step"] else None
    return metadata["arm_hash"] in (record.arm_hash, inherited) and metadata["seed"] == record.seed


def _is_own(path: Path, step: int) -> bool:
    """Whether it holds its run's checkpoint of that step, and no link or file of a user's."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    if files != _files(path) or any(file.is_symlink() for file in (path, *files)):
        return False
    record = RunFolder(path.parent.parent).read_any_record()
    try:
        # torch names the archive's root after a path, and satlab saves to a stream without one.
        if not all(zipfile.Path(file, "archive/").exists() for file in files):
            return False  # A user has loaded it and saved it again.
        first = _mapped(files[0])
        _, shards = first.get("shard", (0, 1))
        return (first["step"], shards) == (step, len(files)) and _is_of_run(first, record)
    except Exception:  # A file of any other kind may have this name.
        return False


def _discard(path: Path) -> None:
    """A folder is renamed first, so that a kill leaves no half of it under a checkpoint's name."""
    if path.is_dir():
        _delete_draft(path.rename(_draft_path(path.parent)))
    else:
        path.unlink()


def _draft_path(folder: Path) -> Path:
    return folder / f"{secrets.token_hex(4)}.partial"


def _delete_draft(path: Path) -> None:
    if path.is_symlink():
        return
    # The folder stays if it holds a user's file, or one that NFS keeps while it is mapped.
    with suppress(OSError):
        for file in _named(path, rf"{SHARD_NAME}(\.[0-9a-f]+\.partial)?"):
            file.unlink()
        path.rmdir()


def _named(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name))


def _by_step(folder: Path) -> list[tuple[int, Path]]:
    """Each checkpoint with its step, newest first."""
    paths = _named(folder, STEP_NAME)
    return sorted(((int(path.stem.removeprefix("step-")), path) for path in paths), reverse=True)


def _files(path: Path) -> list[Path]:
    return _named(path, SHARD_NAME) if path.is_dir() else [path]


def _mapped(file: Path) -> Content:
    content: Content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    return content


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
