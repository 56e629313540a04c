"""A copy of satlab's code as it is now, for jobs that start later."""

import shutil
import tempfile
from pathlib import Path

from satlab.files import PACKAGE, write_text
from satlab.runs.provenance import COMMIT_FILE, current_code
from satlab.runs.queue import launch_folder


def freeze(study: Path) -> Path:
    """A folder to put first on the jobs' Python path. A task carries its plug-ins' code itself."""
    folder = Path(tempfile.mkdtemp(dir=launch_folder(study, "code"))).absolute()
    shutil.copytree(PACKAGE, folder / "satlab", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    write_text(folder / COMMIT_FILE, current_code().commit or "")
    return folder
