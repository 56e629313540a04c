"""Keep users' text as text in configs, where Hydra would read `${...}` or `1e3` as more."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from satlab.spec.yaml_reading import parse_yaml


def escape_interpolation(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _unescape_interpolation(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


class _Dumper(yaml.SafeDumper):
    """Text such as 1e3 is quoted too, since it is a number to Hydra though not to PyYAML."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d._]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def dump_config(config: dict[str, Any]) -> str:
    """Write YAML that both Hydra and `load_config` read back as `config`."""
    escaped = _map_text(config, escape_interpolation)
    return yaml.dump(escaped, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def load_config(content: bytes) -> Any:
    return _map_text(parse_yaml(content), _unescape_interpolation)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value
