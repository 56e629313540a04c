"""A run keeps a copy of each plug-in's source, so that it outlives edits to the original."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from satlab.errors import SatlabError
from satlab.files import write_text
from satlab.runs.folder import RunFolder
from satlab.spec.model import ModelSpec, PluginSpec
from satlab.spec.plugins import check_unchanged, read_source, source_digest


def save_sources(folder: RunFolder, plugins: Iterable[PluginSpec]) -> None:
    for plugin in plugins:
        if not plugin.source_sha256:  # one of torch's or Lightning's own
            continue
        check_unchanged(plugin)
        _copy(folder, plugin).parent.mkdir(exist_ok=True)
        write_text(_copy(folder, plugin), read_source(plugin.source))


def with_sources(model: ModelSpec, folder: RunFolder, trust_copies: bool) -> ModelSpec:
    """A stored spec, with each plug-in pointing to the code that was trained."""
    found = (replace(one, source=_find(one, folder, trust_copies)) for one in model.plugins)
    return replace(model, plugins=tuple(found))


def _find(plugin: PluginSpec, folder: RunFolder, trust_copies: bool) -> str:
    configured = folder.read_config().arch.plugins.get(plugin.name)
    original = configured.target.rpartition(":")[0] if configured else plugin.name
    copy = _copy(folder, plugin).resolve()
    # A run folder may come from anyone, so code inside it runs only when the user says so.
    inside = original.endswith(".py") and Path(original).resolve().is_relative_to(copy.parents[1])
    if not inside and _holds(original, plugin):
        return original
    changed = f"The plug-in {plugin.name} in {original} is no longer what {folder.path} trained"
    if not _holds(str(copy), plugin):
        raise SatlabError(f"{changed}, nor is its copy {copy}. Restore either one.")
    if not trust_copies:
        raise SatlabError(f"{changed}. To run the copy in {copy}, add trust_plugins=true.")
    return str(copy)


def _copy(folder: RunFolder, plugin: PluginSpec) -> Path:
    return folder.path / "plugins" / f"{plugin.name}.py"


def _holds(source: str, plugin: PluginSpec) -> bool:
    with suppress(SatlabError):
        return source_digest(source) == plugin.source_sha256
    return False
