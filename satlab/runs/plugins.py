"""A run keeps a copy of each plug-in's source, so that it outlives edits to the original."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from satlab.errors import SatlabError
from satlab.files import write_text
from satlab.runs.folder import CONFIG_FILE, RunFolder
from satlab.runs.trust import announce, folders_of_study, vet
from satlab.spec.model import ModelSpec, PluginSpec
from satlab.spec.plugins import check_unchanged, read_source, source_digest


def save_sources(folder: RunFolder, plugins: Iterable[PluginSpec]) -> None:
    for plugin in plugins:
        if not plugin.source_sha256:  # one of torch's or Lightning's own
            continue
        check_unchanged(plugin)
        copy = stored_copy(folder.path, plugin.name)
        copy.parent.mkdir(exist_ok=True)
        write_text(copy, read_source(plugin.source))


def with_sources(model: ModelSpec, folder: RunFolder, is_trusted: bool) -> ModelSpec:
    """A stored spec, with each plug-in pointing to the code that was trained."""
    found = tuple(replace(one, source=_find(one, folder, is_trusted)) for one in model.plugins)
    for plugin in found:
        announce(plugin.name, plugin.source)
    return replace(model, plugins=found)


def _find(plugin: PluginSpec, folder: RunFolder, is_trusted: bool) -> str:
    configured = folder.read_config().arch.plugins.get(plugin.name)
    original = configured.target.rpartition(":")[0] if configured else f"{plugin.name}.py"
    vet(plugin.name, original, folders_of_study(folder.path), is_trusted)
    if _holds(original, plugin):
        return original
    copy = stored_copy(folder.path, plugin.name).resolve()
    changed = f"The plug-in {plugin.name} in {original} is no longer what {folder.path} trained"
    if not _holds(str(copy), plugin):
        raise SatlabError(f"{changed}, nor is its copy {copy}. Restore either one.")
    if not is_trusted:
        raise SatlabError(f"{changed}. To run the copy in {copy}, add trust_plugins=true.")
    return str(copy)


def vet_teacher(teacher: Path, run: Path, is_trusted: bool) -> None:
    """A student's config names its teacher, whose own config may point back into the study."""
    if (teacher / CONFIG_FILE).is_file():
        for name, plugin in RunFolder(teacher).read_config().arch.plugins.items():
            vet(name, plugin.target.rpartition(":")[0], folders_of_study(run), is_trusted)


def stored_copy(run: Path, name: str) -> Path:
    return run / "plugins" / f"{name}.py"


def _holds(source: str, plugin: PluginSpec) -> bool:
    with suppress(SatlabError):
        return source_digest(source) == plugin.source_sha256
    return False
