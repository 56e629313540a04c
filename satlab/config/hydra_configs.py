"""Compose configs with Hydra, from satlab's own folder and the user's.

Hydra takes a fifth of a second to compose a config, and a sweep may have thousands. So it composes
each choice of groups once, and the other overrides are set on a copy of the result.
"""

import pickle
import shutil
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from satlab.config.overrides import quoted
from satlab.errors import SatlabError
from satlab.files import bundled
from satlab.log import ON_STDERR, log
from satlab.spec.yaml_files import parse_yaml

GROUPS = {path.name for path in bundled("conf").iterdir() if path.is_dir()} - {"hydra"}
STORED = "stored_run"  # the name under which Hydra knows a run's config.yaml


def _bundled_contents() -> Hashable:
    return frozenset((path, path.read_bytes()) for path in bundled("conf").rglob("*.yaml"))


@dataclass
class HydraConfigs:
    """The configs that one command can compose. It works only within `own_hydra`."""

    config_name: str
    config_dir: Path | None = None

    def __post_init__(self) -> None:
        self._bundled, self._command_token = _bundled_contents(), object()
        self._own_search_path = []
        if self.config_dir:
            self._own_search_path = [f"hydra.searchpath=[{quoted(f'file://{self.config_dir}')}]"]
        # These configure Hydra itself, and so every job alike.
        self.hydra_overrides = list(self._own_search_path)

    @property
    def is_stored(self) -> bool:
        return self.config_name == STORED

    @property
    def loader(self) -> ConfigLoader:
        return GlobalHydra.instance().config_loader()

    @property
    def _search_path(self) -> list[str]:
        return [line for line in self.hydra_overrides if line.startswith("hydra.searchpath")]

    def options(self, group: str) -> list[str]:
        return self.loader.get_group_options(
            group, config_name="config", overrides=self._search_path
        )

    def has_option(self, group: str, name: str) -> bool:
        """Hydra is slow to list a group, so it is asked only if satlab has no such file."""
        return name in _names_in(bundled("conf") / group) or name in self.options(group)

    def default_choices(self) -> dict[str, str]:
        composed = self._from_cache(self.config_name, self.hydra_overrides, with_hydra=True)
        return dict(composed.hydra.runtime.choices)

    def hydra_yaml(self) -> str:
        return OmegaConf.to_yaml({"hydra": self.compose([], with_hydra=True).hydra})

    def compose(
        self, lines: Sequence[str], with_hydra: bool = False, config_name: str | None = None
    ) -> DictConfig:
        """Returns what `hydra.compose` does. Anything out of the ordinary is left to it."""
        config_name, lines = config_name or self.config_name, [*self.hydra_overrides, *lines]
        # Hydra's section holds the working folder, and another search path may hold any group.
        if with_hydra or self._search_path != self._own_search_path:
            return compose(config_name, lines, with_hydra)
        choices, settings = [], []
        for override in OverridesParser.create().parse_overrides(lines):
            if self._is_choice(override):
                choices.append(str(override.input_line))
            else:
                settings.append(override)
        composed = self._from_cache(config_name, choices)
        for override in settings:
            if not _try_to_set(composed, override):
                return compose(config_name, lines)
        return composed

    def _is_choice(self, override: HydraOverride) -> bool:
        """Whether the override chooses a group's file or configures Hydra, and sets no key."""
        key = override.key_or_group
        if override.is_sweep_override() or key.replace("/", ".").partition(".")[0] == "hydra":
            return True
        if isinstance(override.value(), dict):  # Hydra merges it into the group's section.
            return False
        return key in GROUPS or bool(self.config_dir and _names_in(self.config_dir / key))

    def _from_cache(
        self, config_name: str, lines: Sequence[str], with_hydra: bool = False
    ) -> DictConfig:
        """Commands share what comes from satlab's files alone. The user's may change in between."""
        reads_users_files = config_name == STORED or self._search_path
        sources = self._command_token if reads_users_files else self._bundled
        return pickle.loads(_pickled_config(sources, config_name, tuple(lines), with_hydra))


@lru_cache(maxsize=1024)
def _pickled_config(
    _sources: Hashable, config_name: str, lines: tuple[str, ...], with_hydra: bool
) -> bytes:
    """Unpickling gives each caller a copy of its own, and is quicker than a deep copy."""
    return pickle.dumps(compose(config_name, list(lines), with_hydra))


def _names_in(folder: Path) -> list[str]:
    return [path.stem for path in folder.glob("*.yaml")]


def _try_to_set(config: DictConfig, override: HydraOverride) -> bool:
    """Apply `key=value`, `++key=value`, or `+key=value` for a new key. Refuse any other form."""
    if override.is_delete() or override.package is not None:
        return False
    key, may_add = override.key_or_group, override.is_add() or override.is_force_add()
    try:
        if override.is_add() and OmegaConf.select(config, key) is not None:
            return False
        OmegaConf.update(config, key, override.value(), merge=True, force_add=may_add)
    except OmegaConfBaseException as error:
        raise ConfigCompositionException(f"Could not apply {override.input_line}") from error
    return True


@contextmanager
def own_hydra(config_dir: Path | None) -> Iterator[None]:
    """Start Hydra for one command. It is global, and the program that calls satlab may use it."""
    with _bundled_folder(without=_replaced_configs(config_dir) if config_dir else []) as folder:
        theirs, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
        try:
            with initialize_config_dir(str(folder), job_name="satlab", version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = theirs


def _replaced_configs(folder: Path) -> list[Path]:
    """Find satlab's configs that have a namesake in `folder`, which Hydra would ignore."""
    if not folder.is_dir():
        raise SatlabError(f"There is no folder {folder}. --config-dir takes one that holds arch/.")
    replaced = []
    for path in sorted(folder.glob("*/*.yaml")):
        if (bundled("conf") / path.relative_to(folder)).exists():
            group, name = path.parent.name, path.stem
            with suppress(yaml.YAMLError, KeyError, TypeError):  # Hydra reports a faulty file.
                if name in parse_yaml(path.read_bytes())["defaults"]:
                    raise SatlabError(
                        f"{path} replaces satlab's {group}={name}, so it cannot build on it. "
                        f"Rename it, or start from a copy of {bundled('conf') / group / path.name}"
                    )
            log.info(f"Note: {group}={name} is your {path}, and not satlab's own.", extra=ON_STDERR)
            replaced.append(path.relative_to(folder))
    return replaced


@contextmanager
def _bundled_folder(without: list[Path]) -> Iterator[Path]:
    """Give satlab's folder of configs, or a temporary copy that lacks some of its files."""
    if not without:
        yield bundled("conf")
        return
    with tempfile.TemporaryDirectory(prefix="satlab-conf-") as copy:
        for path in bundled("conf").rglob("*.yaml"):
            if (name := path.relative_to(bundled("conf"))) not in without:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy / name)
        yield Path(copy)
