"""Find a command's module by its name, so that no other code has to import it."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def find_command(name: str) -> ModuleType:
    """A module of `satlab.commands`, or else the `command` module of the package of that name.

    A package that trains runs of its own also has `compare(study)` and `audit(folder, trust)`.
    """
    thin = f"satlab.commands.{name}"
    return import_module(thin if find_spec(thin) else f"satlab.{name}.command")
