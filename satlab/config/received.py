"""A stored config may come from anyone, so the code that it names is vetted before it is loaded."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from satlab.config.locations import plugin_sections
from satlab.errors import SatlabError
from satlab.runs.copies import list_copies, own_file
from satlab.runs.folder import RunFolder
from satlab.runs.plugins import check_allowed, stored_code
from satlab.runs.trust import announce, file_of
from satlab.spec.plugin_code import READ_BY_COMMAND

HARMLESS_HYDRA_KEYS = {"run", "sweep", "output_subdir", "verbose"}


@dataclass
class ReceivedConfig:
    path: Path
    content: dict[str, Any]
    is_run: bool = False  # whether the user has named its folder, to go on with that run
    is_trusted: bool = False
    _vetted: set[tuple[str, str]] = field(default_factory=set)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path.parent)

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

    def vet_plugins(self, raw: dict[str, Any], trains: bool) -> None:
        """`raw` is resolved. A file that has gone is replaced by the run's copy."""
        for key, name, section in plugin_sections(raw):
            target = section["target"]
            is_needed = trains or key.startswith(("arch.", "objective."))
            if not is_needed or (name, target) in self._vetted:
                continue
            source, file, run = target.rpartition(":")[0], file_of(target), self.path.parent
            has_copy = name in list_copies(run) or own_file(run, name).is_file()
            if has_copy and not (file and file.exists()) and self.is_trusted:
                READ_BY_COMMAND[source] = stored_code(self.folder, name, source)
            elif has_copy and not (file and file.exists()):
                raise SatlabError(
                    f"{source} is gone. To run its copy in {run / 'plugins'}, add "
                    "trust_plugins=true."
                )
            else:
                check_allowed(name, target, self.folder, self.is_trusted)
                announce(name, source)
            self._vetted.add((name, target))
