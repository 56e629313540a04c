"""Where a user's config has the name of one of satlab's, Hydra would take satlab's in silence."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from satlab.errors import SatlabError
from satlab.files import bundled
from satlab.log import ON_STDERR, log
from satlab.spec.yaml_reading import parse_yaml


def replaced_configs(folder: Path) -> list[Path]:
    """Those of satlab's configs that give way to a file in the user's `folder`."""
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
def own_configs(without: list[Path]) -> Iterator[Path]:
    if not without:
        yield bundled("conf")
        return
    with tempfile.TemporaryDirectory(prefix="satlab-conf-") as copy:
        for path in bundled("conf").rglob("*.yaml"):
            if (name := path.relative_to(bundled("conf"))) not in without:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy / name)
        yield Path(copy)
