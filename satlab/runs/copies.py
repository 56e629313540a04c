"""A run keeps a copy of each plug-in's code, so that it outlives edits to the original."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from satlab.errors import SatlabError
from satlab.files import read_validated, write_json, write_text
from satlab.spec.model import PluginCode, PluginSpec
from satlab.spec.plugin_code import code_digest, read_file

INDEX_FORMAT = 1
REMEDY = "Restore it from a backup."


class Copy(BaseModel):
    entry: str
    digest: str
    files: dict[str, str]  # by module, the path below plugins/
    libraries: tuple[str, ...]


class Index(BaseModel):
    format: int = INDEX_FORMAT
    plugins: dict[str, Copy]


def own_file(run: Path, name: str) -> Path:
    """The copy of the file that the plug-in's target names."""
    return run / "plugins" / f"{name}.py"


def list_copies(run: Path) -> dict[str, Copy]:
    if not (path := run / "plugins" / "index.json").exists():
        return {}
    return read_validated(path, Index, INDEX_FORMAT, REMEDY).plugins


def save_copies(run: Path, plugins: Iterable[PluginSpec]) -> None:
    """Add them to those that the run has. An installed library is only named."""
    folder, copies = run / "plugins", list_copies(run)
    for plugin in plugins:
        if plugin.name in copies or not (code := plugin.code) or not code.digest:
            continue
        files = {}
        for module, file in code.modules.items():
            ending = "/__init__.py" if file.is_package else ".py"
            files[module] = f"{plugin.name}.imports/{module.replace('.', '/')}{ending}"
            if module == code.entry and plugin.source.endswith(".py"):
                files[module] = own_file(run, plugin.name).name
            (folder / files[module]).parent.mkdir(parents=True, exist_ok=True)
            if not (folder / files[module]).exists():
                write_text(folder / files[module], file.text)
        copies[plugin.name] = Copy(
            entry=code.entry, digest=code.digest, files=files, libraries=code.libraries
        )
        folder.mkdir(exist_ok=True)
        write_json(folder / "index.json", Index(plugins=copies).model_dump())


def read_copy(run: Path, name: str, copy: Copy) -> PluginCode:
    folder = (run / "plugins").absolute()
    modules = {module: read_file(folder / file) for module, file in copy.files.items()}
    if modules and code_digest(copy.entry, modules) != copy.digest:
        raise SatlabError(f"The copy of the plug-in {name} in {folder} has been edited. {REMEDY}")
    return PluginCode(copy.entry, copy.digest, modules, copy.libraries)
