"""A plug-in's identity: its own code, and that of the local modules it imports at any depth."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from importlib.abc import MetaPathFinder
from pathlib import Path
from traceback import walk_stack
from typing import Any

import psutil

from satlab.errors import SatlabError
from satlab.files import digest
from satlab.spec.model import PluginCode, PluginSpec, SourceFile
from satlab.spec.modules import FRAMEWORK, find_module, is_library, is_pythons_own
from satlab.spec.plugins import IMPORTER, blamed_on, import_code
from satlab.spec.syntax import has_computed_import, imported_names, syntax_digest

CLOCK_MARGIN_SECONDS = 2  # The system gives a process's start only roughly.
# A command reads each source once, so that all its jobs get the same code.
READ_BY_COMMAND: dict[str, PluginCode] = {}

file_digest = lru_cache(maxsize=4096)(syntax_digest)


def locate(name: str, target: str, options: dict[str, Any]) -> PluginSpec:
    """The plug-in at `target`, with its code as this command first read it."""
    source, _, class_name = target.rpartition(":")
    if source not in READ_BY_COMMAND:
        READ_BY_COMMAND[source] = read_code(name, source)
    code = READ_BY_COMMAND[source]
    return PluginSpec(
        name=name,
        class_name=class_name,
        source=source,
        source_sha256=code.digest,
        options=options,
        code=code,
    )


def read_code(name: str, source: str) -> PluginCode:
    """Read a .py file or a module. It is also run, since it may change Python's path."""
    importlib.invalidate_caches()
    code = _follow_imports(source, ())
    if not code.modules:
        return code
    if any(has_computed_import(file.text) for file in code.modules.values()):
        IMPORTER.forget(code)  # Python tells nobody of an import that it has done before.
    computed: set[str] = set()
    with (
        blamed_on(PluginSpec(name=name, class_name=""), "could not be imported"),
        _WATCH.collecting(computed),
    ):
        import_code(code)
    if (whole := _follow_imports(source, computed)) != code:
        IMPORTER.forget(whole)  # Those that were found only now have not run from their text.
    return whole


def check_compatible(plugins: Iterable[PluginSpec]) -> None:
    """A process has only one module of each name, so a run's plug-ins must agree on it."""
    files: dict[str, SourceFile] = {}
    for plugin in plugins:
        for name, file in plugin.code.modules.items() if plugin.code else ():
            if files.setdefault(name, file).text != file.text:
                raise SatlabError(
                    f"The plug-ins import two modules called {name}: {files[name].path} and "
                    f"{file.path}. Rename one of them."
                )


def code_digest(entry: str, modules: Mapping[str, SourceFile]) -> str:
    """The plug-in's own file counts without its name, and an empty __init__.py not at all."""
    imports = {name: file_digest(file.text) for name, file in modules.items() if name != entry}
    imports = {name: found for name, found in imports.items() if found != file_digest("")}
    return digest([file_digest(modules[entry].text), imports])


def read_file(path: Path) -> SourceFile:
    try:
        text = importlib.util.decode_source(path.read_bytes())
        is_recent = path.stat().st_ctime > psutil.Process().create_time() - CLOCK_MARGIN_SECONDS
    except (OSError, SyntaxError, ValueError) as error:
        raise SatlabError(f"The plug-in source {path} cannot be read: {error}.") from None
    return SourceFile(str(path), text, is_recent)


def _follow_imports(source: str, further: Iterable[str]) -> PluginCode:
    modules: dict[str, SourceFile] = {}
    libraries: set[str] = set()
    if source.endswith(".py"):
        file, beside = read_file(Path(source).absolute()), Path(source).absolute().parent
        entry = f"satlab_plugin_{digest(file.text)[:16]}"
        modules[entry], waiting = file, {*further, *imported_names(file.text, "")}
    else:
        entry, beside, waiting = source, None, {*further, source}
    seen = set()
    while waiting:
        seen.add(name := waiting.pop())
        top = name.partition(".")[0]
        if top in ("", "__main__", *FRAMEWORK) or is_pythons_own(top):
            continue
        if is_library(top) or not (found := dict(find_module(name, beside))):
            libraries.add(top)
            continue
        for module, spec in found.items():
            if module in modules or not spec.origin:
                continue
            if not spec.origin.endswith(".py"):
                libraries.add(module)
                continue
            modules[module] = file = read_file(Path(spec.origin).absolute())
            package = module if file.is_package else module.rpartition(".")[0]
            waiting |= set(imported_names(file.text, package)) - seen
    if entry in modules:
        return PluginCode(entry, code_digest(entry, modules), modules, tuple(sorted(libraries)))
    if not is_pythons_own(entry) and entry not in dict(find_module(entry)):
        raise SatlabError(f"The plug-in source {source} cannot be read: no such module is found.")
    is_framework = entry.partition(".")[0] in FRAMEWORK
    return PluginCode(entry, None if is_framework else digest(entry), {}, tuple(libraries))


class _ImportWatch(MetaPathFinder):
    """Sees a plug-in import a local module that its text does not name.

    While the plug-in is being read, that module joins its code. Later, no hash would cover it.
    """

    found: set[str] | None = None

    @contextmanager
    def collecting(self, found: set[str]) -> Iterator[None]:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        before, self.found = self.found, found
        try:
            yield
        finally:
            self.found = before

    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> None:
        stack = walk_stack(sys._getframe(1))
        callers = (frame.f_globals.get("__name__", "") for frame, _ in stack)
        caller = next((module for module in callers if "importlib" not in module), "")
        if name in IMPORTER.files or not (caller in IMPORTER.files or caller in (self.found or ())):
            return
        spec = None if is_library(name) else dict(find_module(name)).get(name)
        if not spec or not str(spec.origin).endswith(".py"):
            return
        if self.found is not None:
            self.found.add(name)
        elif any(caller in code.modules for code in READ_BY_COMMAND.values()):
            raise SatlabError(
                f"{IMPORTER.files[caller].path} imports {name} by a computed name, so an edit to "
                f"it would go unnoticed. Add `import {name}` to that file."
            )


_WATCH = _ImportWatch()
