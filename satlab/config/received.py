"""A stored config may come from anyone, so the code that it names is vetted before it is loaded."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from satlab.errors import SatlabError
from satlab.runs.folder import RECORD_FILE, RUN_NAME
from satlab.runs.plugins import stored_copy, vet_teacher
from satlab.runs.trust import announce, folders_of_study, studies_around, vet
from satlab.spec.model import PluginSpec
from satlab.spec.plugins import load_target

HARMLESS_HYDRA_KEYS = {"run", "sweep", "output_subdir", "verbose"}


@dataclass
class ReceivedConfig:
    path: Path
    content: dict[str, Any]
    is_run: bool = False  # whether the user has named its folder as one
    is_trusted: bool = False
    _announced: set[tuple[str, str]] = field(default_factory=set)

    def settle(self, is_trusted: bool) -> None:
        """Call it before Hydra composes the config, since Hydra imports what some keys name."""
        self.is_trusted = is_trusted
        hydra = self.content.get("hydra") or {}
        risky = ["defaults"] if self.content.get("defaults") else []
        if isinstance(hydra, dict):
            risky += [f"hydra.{key}" for key in hydra if key not in HARMLESS_HYDRA_KEYS]
        else:
            risky.append("hydra")
        if risky and not is_trusted:
            raise SatlabError(
                f"{self.path} sets {', '.join(risky)}, through which Hydra can run any code. "
                "satlab stores no such key. Remove it, or add trust_plugins=true."
            )

    def vet_plugins(self, raw: dict[str, Any], given: Container[str]) -> None:
        """`raw` is resolved. A target in `given` is the user's own choice."""
        for key, name, section in _targets(raw):
            if key in given:
                continue
            source, _, own_name = section["target"].rpartition(":")
            copy = stored_copy(self.path.parent, name).absolute()
            if source.endswith(".py") and not Path(source).exists() and copy.is_file():
                source, section["target"] = str(copy), f"{copy}:{own_name}"
            vet(name, source, self._study(), self.is_trusted)
            if key.startswith("callbacks.") and not self.is_trusted:
                _check_is_class(name, source, own_name)
            if (name, source) not in self._announced:
                self._announced.add((name, source))
                announce(name, source)

    def vet_teacher(self, raw: dict[str, Any], given: Container[str]) -> None:
        if isinstance(teacher := raw.get("run"), str) and "run" not in given:
            vet_teacher(Path(teacher).expanduser(), self.path.parent, self.is_trusted)

    def _study(self) -> list[Path]:
        """A config that the user keeps beside their own plug-ins belongs to no study."""
        folder = self.path.absolute().parent
        if self.is_run or (folder / RECORD_FILE).exists() or re.search(RUN_NAME, folder.name):
            return folders_of_study(folder)
        return [folder.resolve() / "plugins", *studies_around(self.path)]


def _check_is_class(name: str, source: str, own_name: str) -> None:
    """A callback's arguments all come from the config, so a function could do anything."""
    plugin = PluginSpec(name=name, class_name=own_name, source=source)
    if not source.endswith(".py") and not isinstance(load_target(plugin), type):
        raise SatlabError(
            f"{name} names the function {source}:{own_name}, which a stored config could call with "
            "any arguments. If you meant that, add trust_plugins=true."
        )


def _targets(raw: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each plug-in's key, its name and its section. Nothing has been validated yet."""
    sections = {key: raw.get(key) for key in ("optim", "schedule", "objective")}
    sections |= {f"callbacks.{name}": one for name, one in _mapping(raw, "callbacks").items()}
    named = {f"{key}.target": (f"{key}.target", one) for key, one in sections.items()}
    for name, one in _mapping(_mapping(raw, "arch"), "plugins").items():
        named[f"arch.plugins.{name}.target"] = (name, one)
    for key, (name, section) in named.items():
        if isinstance(section, dict) and isinstance(section.get("target"), str):
            yield key, name, section


def _mapping(section: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := section.get(key), dict) else {}
