"""Opening a study runs none of the code that came with it, unless the user says so."""

import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from satlab.errors import SatlabError
from satlab.log import ON_STDERR, log

STUDY_MARKS = (".locks", ".begun", "study.json")


def folders_of_study(run: Path) -> list[Path]:
    """Where code may have come with this run: beside it, and in any study that holds it."""
    folders = []
    for path in (run.absolute(), run.resolve()):
        folders += [path.parent.resolve(), *studies_around(path)]
    return folders


def studies_around(path: Path) -> list[Path]:
    above = path.resolve().parents
    return [one for one in above if _is_study(one)]


def _is_study(folder: Path) -> bool:
    """Hidden files are often lost on the way, so a run marks one too."""
    is_marked = any((folder / mark).exists() for mark in STUDY_MARKS)
    return is_marked or any(folder.glob("*-seed*/run.json"))


def lies_in(source: str, folders: list[Path]) -> bool:
    """Whether a .py file or a module is in one of them. Nothing is imported to find out."""
    places = [Path(source).expanduser()] if source.endswith(".py") else list(_places_of(source))
    # A link in the study is the study's choice too, wherever it leads.
    named = (one.resolve() for place in places for one in (place, *place.absolute().parents))
    return any(place.is_relative_to(folder) for place in named for folder in folders)


def _places_of(module: str) -> Iterator[Path]:
    """The file of the module, and those of the packages above it."""
    search = sys.path
    for name in module.split("."):
        if not name or (found := PathFinder.find_spec(name, search)) is None:
            return
        if found.origin:
            yield Path(found.origin)
        search = [str(Path(place or ".", name)) for place in search]


def vet(name: str, source: str, study: list[Path], is_trusted: bool) -> None:
    """Call it before a stored run's plug-in is read or imported."""
    if not is_trusted and lies_in(source, study):
        raise SatlabError(
            f"The plug-in {name} is {source}, which lies in the study and may have come with it. "
            "Read it, and add trust_plugins=true to run it."
        )
    if not is_trusted and is_pythons_own(source):
        raise SatlabError(
            f"The plug-in {name} names Python's own module {source}, through which a stored "
            "config could run any command. If you meant that, add trust_plugins=true."
        )


def is_pythons_own(source: str) -> bool:
    return not source.endswith(".py") and source.partition(".")[0] in sys.stdlib_module_names


def announce(name: str, source: str) -> None:
    log.info(f"Loading the plug-in {name} from {source}.", extra=ON_STDERR)
