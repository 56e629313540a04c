"""Faults that the user can put right."""

import errno
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from textwrap import shorten

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130  # exit statuses
SYSTEM_REMEDIES: dict[int | None, str] = {
    **dict.fromkeys(
        (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP),
        "This file system seems to lack flock, with which satlab keeps two jobs apart. Put "
        "runs_dir and cache_dir on another. Lustre needs the mount option flock.",
    ),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Check the free space there."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check the path's permissions."),
    **dict.fromkeys(
        (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP),
        "Check the path.",
    ),
}


class SatlabError(Exception):
    """One or more faults, each naming its cause and the way out. Shown without a traceback."""

    @property
    def faults(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.args))

    def __str__(self) -> str:
        if len(self.faults) == 1:
            return self.faults[0]
        return f"{len(self.faults)} faults:" + "".join(f"\n- {fault}" for fault in self.faults)


class Resumable(SatlabError):
    """A fault outside the input, such as the network's, after which the work so far is kept."""


@contextmanager
def about_source(name: str, data_name: str) -> Iterator[None]:
    """In a mixture, say whose keys a fault means."""
    try:
        yield
    except SatlabError as error:
        if data_name != "mix":
            raise
        faults = (
            re.sub(r"(?<![\w/.-])data\.(?=[a-z])", f"data.sources.{name}.", f) for f in error.faults
        )
        raise type(error)(*(f"In the source {name}: {fault}" for fault in faults)) from None


def summarise(error: Exception) -> str:
    """Shorten a library's error to one line."""
    return shorten(f"{type(error).__name__}: {error}", 300, placeholder=" ...").rstrip(".")


def explain(error: SatlabError | OSError) -> str:
    if isinstance(error, SatlabError):
        return str(error)
    if isinstance(error, BrokenPipeError):
        return "Stopped early, because the reader of its output has gone."
    return f"{error}. {SYSTEM_REMEDIES.get(error.errno, '')}".strip()


def suggest(name: str, known: Iterable[str]) -> str:
    """Suggest the known name closest to a mistyped one, or else list all of them."""
    known = sorted(known)
    if close := get_close_matches(name, known, n=1, cutoff=0.75):
        return f"Did you mean {close[0]}?"
    return f"Known: {', '.join(known) or 'none'}."


def choices(name: str, known: Collection[str]) -> str:
    """For a short list. The closest name may well not be what was meant, so all are given."""
    hint = suggest(name, known)
    listed = f"The choices are {', '.join(sorted(known))}."
    return listed if hint.startswith("Known") else f"{hint} {listed}"


def counted(number: int, noun: str) -> str:
    """The number and its noun, as in "1 run" or "3 runs"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
