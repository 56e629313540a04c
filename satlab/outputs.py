"""Write results among a user's files, replacing or deleting only what satlab can show it wrote.

A folder's ledger lists the SHA-256 and the name of everything written there. It only grows, and
before the files do, so neither a kill nor a second writer leaves a file that it does not list.
"""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from itertools import count
from pathlib import Path

from satlab.errors import SatlabError
from satlab.files import file_sha256, parse_json, write_bytes
from satlab.log import log

LEDGER = ".satlab-written"
SHELF = "superseded"


def write_outputs(
    folder: Path,
    files: Mapping[str, bytes],
    *,
    stale: Iterable[str] = (),
    inherited: Collection[str] = (),
) -> None:
    """Write the files under their names, or none of them if a user's file is in the way.

    What satlab wrote earlier under the globs of `stale` is deleted. The `inherited` names are
    from before the folder's ledger, and may have been edited since, so they are set aside.
    """
    check_outputs(folder, files, inherited)
    if present := [name for name in inherited if (folder / name).is_file()]:
        shelf = set_aside(folder, present)
        log.info(f"Note: moved earlier results to {shelf}, since they may hold edits of yours.")
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    _add_to_ledger(folder, files)
    for name, content in files.items():
        write_bytes(folder / name, content)
    ledger = _read_ledger(folder)
    for path in [path for pattern in stale for path in folder.glob(pattern)]:
        name = path.relative_to(folder).as_posix()
        if name not in files and _is_as_written(path, ledger.get(name)):
            path.unlink(missing_ok=True)


def check_outputs(folder: Path, names: Iterable[str], inherited: Collection[str] = ()) -> None:
    """Refuse names that hold a user's work. A file that the user has edited is such work."""
    ledger, faults = _read_ledger(folder), []
    for name in names:
        path = folder / name
        if os.path.lexists(path.parent) and not path.parent.is_dir():
            faults.append(f"{path.parent} is not a folder. Move it, and repeat the command.")
        elif name in inherited and path.is_file():
            continue
        elif os.path.lexists(path) and not _is_as_written(path, ledger.get(name)):
            cause = "satlab has no record of writing it"
            if name in ledger:
                cause = "it has changed since satlab wrote it"
            faults.append(
                f"{path} would be replaced, but {cause}. Move or delete it, and repeat the command."
            )
    if faults:
        raise SatlabError(*faults)


def predates_ledger(path: Path, keys: Collection[str]) -> bool:
    """Whether this is a JSON result with these keys, of which its folder's ledger knows nothing."""
    if not path.is_file() or path.name in _read_ledger(path.parent):
        return False
    try:
        content = parse_json(path.read_bytes())
    except ValueError:
        return False
    return isinstance(content, dict) and content.keys() >= set(keys)


def set_aside(folder: Path, names: Iterable[str]) -> Path:
    """Move files or folders, in this order, to a new folder in which satlab looks for nothing."""
    shelves = (folder / SHELF / f"files.{number}" for number in count(1))
    shelf = next(path for path in shelves if not os.path.lexists(path))
    shelf.mkdir(parents=True)
    for name in names:
        (shelf / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / name, shelf / name)  # A subfolder may be a link to another disk.
    return shelf


def _is_as_written(path: Path, hashes: Collection[str] | None) -> bool:
    if not hashes or path.is_symlink() or not path.is_file():
        return False
    return file_sha256(path) in hashes


def _read_ledger(folder: Path) -> dict[str, set[str]]:
    """Every hash that each name has had."""
    ledger: dict[str, set[str]] = {}
    if (folder / LEDGER).is_file():
        for line in (folder / LEDGER).read_bytes().splitlines():
            sha256, _, name = os.fsdecode(line).partition("  ")
            ledger.setdefault(name, set()).add(sha256)
    return ledger


def _add_to_ledger(folder: Path, files: Mapping[str, bytes]) -> None:
    lines = [f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items()]
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    with os.fdopen(os.open(folder / LEDGER, flags, 0o666), "ab") as file:
        # The empty line ends any line that a kill has cut short.
        file.write(os.fsencode("".join(["\n", *lines])))
        file.flush()
        os.fsync(file.fileno())
