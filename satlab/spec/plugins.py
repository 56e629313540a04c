"""Find and load the classes and functions that researchers add from outside satlab."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from satlab.errors import SatlabError
from satlab.spec.model import PluginSpec


def read_source(source: str) -> str:
    """The text of a .py file or of a module, as Python reads it."""
    try:
        if source.endswith(".py"):
            return importlib.util.decode_source(Path(source).read_bytes())
        found = importlib.util.find_spec(source)
        if found is None or not found.has_location or found.origin is None:
            raise ImportError("no such module is installed")
        return importlib.util.decode_source(Path(found.origin).read_bytes())
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        raise SatlabError(f"The plug-in source {source} cannot be read: {error}.") from None


def source_digest(source: str) -> str:
    return hashlib.sha256(read_source(source).encode()).hexdigest()


@cache
def load_target(plugin: PluginSpec) -> Any:
    """The class or function that the plug-in names."""
    with blamed_on(plugin, "could not be imported"):
        if plugin.source.endswith(".py"):
            check_unchanged(plugin)
            module = _run_file(plugin.source)
        else:
            module = _import(plugin)
        found = getattr(module, plugin.class_name, None)
    if not callable(found):
        raise SatlabError(
            f"{plugin.source} has no class or function {plugin.class_name}. Check the target."
        )
    return found


def check_unchanged(plugin: PluginSpec) -> None:
    if plugin.source_sha256 and source_digest(plugin.source) != plugin.source_sha256:
        raise SatlabError(f"{plugin.source} changed while satlab ran. Run the command again.")


def load_class(plugin: PluginSpec) -> Any:
    """A subclass of one of the parts in `satlab.model`."""
    found = load_target(plugin)
    if not isinstance(found, type) or not hasattr(found, "axis"):
        raise SatlabError(
            f"{plugin.class_name} in {plugin.source} must be a subclass of Mixer, FeedForward, "
            "ValueAccess, Residual or Stream, from satlab.model."
        )
    return found


def _import(plugin: PluginSpec) -> ModuleType:
    """Python keeps a module's old code after an edit, which would then train under the new hash."""
    module = importlib.import_module(plugin.source)
    if not (digest := plugin.source_sha256) or not module.__spec__:
        return module
    # It is noted on the spec, since reloading a module gives it a new one.
    if vars(module.__spec__).setdefault("satlab_sha256", digest) != digest:
        raise SatlabError(
            f"{plugin.source} was edited after Python imported it. Reload it or restart "
            "Python, or name it as file.py:Name, which is read afresh."
        )
    return module


def _run_file(path: str) -> ModuleType:
    # Named by content and run from the text, so that no stale copy stands in for an edited file.
    name = f"satlab_plugin_{source_digest(path)[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = path
        try:
            exec(compile(read_source(path), path, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def blamed_on(plugin: PluginSpec, failure: str, remedy: str = "") -> Iterator[None]:
    """Turn an error in a plug-in's code into a message."""
    try:
        yield
    except SatlabError:
        raise
    except Exception as error:
        message = f"The plug-in {plugin.name} {failure}: {explain_failure(error)} {remedy}"
        raise SatlabError(message.strip()) from error


def explain_failure(error: Exception) -> str:
    """The error, and the innermost line that is neither satlab's nor torch's."""
    lines = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0]
        not in ("satlab", "torch", *sys.stdlib_module_names)
    ]
    reason = str(error).partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {reason}{lines[-1] if lines else ''}."
