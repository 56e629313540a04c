"""Find a module without importing it, and tell a user's own code from an installed library."""

import json
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from satlab.files import file_sha256

# These are libraries even where they run from a checkout.
FRAMEWORK = ("satlab", "torch", "lightning")


def find_module(name: str, beside: Path | None = None) -> Iterator[tuple[str, ModuleSpec]]:
    """The packages above the module and then the module, as far as they exist.

    `beside` is a folder to look in if Python's path has no such module.
    """
    path, found = None, ""
    for part in name.split("."):
        found = f"{found}.{part}" if found else part
        if not part or (spec := _find_spec(found, path, beside)) is None:
            return
        yield found, spec
        if not (path := list(spec.submodule_search_locations or ())):
            return


def _find_spec(name: str, path: list[str] | None, beside: Path | None) -> ModuleSpec | None:
    if path:  # By its last name, since Python would look for the package among the imported ones.
        return PathFinder.find_spec(name.rpartition(".")[2], path)
    for finder in sys.meta_path:
        if not hasattr(finder, "imports_from_text") and (spec := finder.find_spec(name, None)):
            return spec
    if beside and (spec := PathFinder.find_spec(name, [str(beside)])):
        return spec
    # Its folder may have left the path since it was imported.
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if not spec or not spec.has_location or hasattr(spec.loader, "imports_from_text"):
        return None
    return spec if Path(spec.origin).exists() else None


def is_pythons_own(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


def is_library(name: str) -> bool:
    top = name.partition(".")[0]
    return top in FRAMEWORK or is_pythons_own(top) or _distribution_of(top) is not None


def library_version(name: str) -> str:
    """A compiled module of the user's own has no version, so its hash stands for one."""
    if installed := _distribution_of(name.partition(".")[0]):
        commit = _origin(installed).get("vcs_info", {}).get("commit_id")
        return f"{installed.version}+{commit[:10]}" if commit else installed.version
    spec = dict(find_module(name)).get(name)
    return file_sha256(Path(spec.origin))[:10] if spec and spec.origin else "not installed"


def _distribution_of(top: str) -> Distribution | None:
    if (spec := dict(find_module(top)).get(top)) is None:
        return None
    places = spec.submodule_search_locations or [spec.origin or ""]
    return _installed_in(Path(next(iter(places))).parent, top)


@cache
def _installed_in(folder: Path, top: str) -> Distribution | None:
    """What was installed from a folder here is the user's own, and changes under one version."""
    for installed in distributions(path=[str(folder)]):
        files = installed.read_text("RECORD")
        if files is None and folder.name.endswith("-packages"):
            files = installed.read_text("top_level.txt")
        if re.search(rf"^{re.escape(top)}([/.]|$)", files or "", re.MULTILINE):
            source = Path(url2pathname(urlparse(_origin(installed).get("url", "")).path))
            return None if "dir_info" in _origin(installed) and source.is_dir() else installed
    return None


def _origin(installed: Distribution) -> dict[str, Any]:
    return dict(json.loads(installed.read_text("direct_url.json") or "{}"))
