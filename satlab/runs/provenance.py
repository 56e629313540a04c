"""Which code and libraries a run used."""

import platform
import shutil
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path

from satlab.files import PACKAGE, digest
from satlab.runs.record import Code
from satlab.version import __version__

COMMIT_FILE = "satlab-commit.txt"  # beside a copy of the package that queued jobs run
LIBRARIES = (
    "torch",
    "lightning",
    "numpy",
    "tiktoken",
    "rustbpe",
    "tokenizers",
    "datasets",
    "hydra-core",
    "wandb",
)


@cache
def current_code() -> Code:
    sources = {
        path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
        for path in PACKAGE.rglob("*.py")
    }
    return Code(version=__version__, commit=_commit(PACKAGE.parent), source_sha256=digest(sources))


def library_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}


def _commit(checkout: Path) -> str | None:
    if (noted := checkout / COMMIT_FILE).is_file():
        return noted.read_text() or None
    # Without this check, an installed copy would report the commit of a project around its venv.
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return None
    result = subprocess.run(
        ["git", "rev-parse", "--verify", "HEAD"], cwd=checkout, capture_output=True, text=True
    )
    return result.stdout.strip() or None
