"""The source of Python's standard library, as a corpus of one document per file."""

import hashlib
import os
import sysconfig
import tokenize
from functools import cache
from pathlib import Path

from satlab.data.sources.text import Records, TextSource
from satlab.errors import SatlabError
from satlab.files import digest

# Other people's packages, tests (which many installs lack), and generated tables, whose near
# copies would sit on both sides of the split.
SKIPPED_FOLDERS = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}
# Written for each install, with its paths in them.
SKIPPED_PREFIXES = ("config-", "_sysconfigdata", "sitecustomize")


def library_root() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def open_library(root: Path) -> TextSource:
    documents = read_documents(root)
    if not documents:
        raise SatlabError(
            f"Too little data: {root} has no .py files. data=stdlib needs a Python that comes "
            "with its library's source."
        )

    def records() -> Records:
        yield from ((text, None) for text in documents)

    return TextSource([records], "Python's standard library", is_shuffled=True)


@cache
def text_digest(root: Path) -> str:
    return digest(read_documents(root))


def read_documents(root: Path) -> list[str]:
    """The distinct, non-empty files, shuffled by a hash of their paths below `root`."""
    paths = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if _wanted(name)]
        paths += [Path(folder, name) for name in names if name.endswith(".py") and _wanted(name)]
    paths.sort(key=lambda path: hashlib.sha256(path.relative_to(root).as_posix().encode()).digest())
    return list(dict.fromkeys(text for text in map(_read_source, paths) if text.strip()))


def _wanted(name: str) -> bool:
    return name not in SKIPPED_FOLDERS and not name.startswith(SKIPPED_PREFIXES)


def _read_source(path: Path) -> str:
    try:
        with tokenize.open(path) as file:
            return file.read()
    except (SyntaxError, UnicodeDecodeError) as error:
        raise SatlabError(f"{path} is not a readable Python source ({error}). Remove it.") from None
