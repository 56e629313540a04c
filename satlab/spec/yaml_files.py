"""Read users' YAML within limits, and keep text as text where Hydra would take it for more."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from satlab.errors import SatlabError
from satlab.files import MAX_DEPTH, TOO_DEEP

MAX_BYTES = 2**21
MAX_VALUES = 100_000  # with each alias written out
TAG = "tag:yaml.org,2002:"
# Hydra reads 1e3 as a number, and PyYAML as text.
EXPONENT = re.compile(r"^[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d+$")
# YAML 1.1 would read 010 as 8, and 1:30 as 90.
OTHER_BASE = re.compile(r"[-+]?(0[\d_]+|.*:.*)")

IsText = Callable[[tuple[str, ...]], bool]  # by the keys that lead to a value


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_implicit_resolver(f"{TAG}float", EXPONENT, list("-+.0123456789"))


def read_yaml(path: Path, is_text: IsText = lambda _keys: False) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    try:
        return parse_yaml(content, is_text)
    except yaml.YAMLError as error:
        reason = str(error).replace('in "<byte string>", ', "at ")
        raise SatlabError(f"{path} is not valid YAML in UTF-8: {reason}") from None


def parse_yaml(content: bytes, is_text: IsText = lambda _keys: False) -> Any:
    """Parse YAML, or raise yaml.YAMLError. Keys are always text, and none may be given twice."""
    if len(content) > MAX_BYTES:
        raise yaml.YAMLError(f"it is over the limit of {MAX_BYTES:,} bytes")
    _check_size(content)
    loader = _Loader(content)
    if (root := loader.get_single_node()) is None:
        return None
    try:
        return loader.construct_document(_as_typed(root, (), is_text))
    except (ValueError, LookupError) as error:  # of a tag that its value does not fit
        raise yaml.YAMLError(str(error)) from None


def _check_size(content: bytes) -> None:
    """A few nested aliases can stand for billions of values, so they are counted unexpanded."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the values in each, and its depth
    open_ones: list[list[Any]] = []  # the anchor, the count at its start, and its depth so far
    values = 0
    for event in yaml.parse(content):
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_ones.append([event.anchor, values, 0])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, inner = open_ones.pop()
            depth = inner + 1
            anchors[anchor] = values - start, depth
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = 1, 0
            values += 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise yaml.YAMLError(f"*{event.anchor} names no value that has ended before it")
            size, depth = anchors[event.anchor]
            values += size
        if open_ones:
            open_ones[-1][2] = max(open_ones[-1][2], depth)
        if len(open_ones) + depth > MAX_DEPTH:
            raise yaml.YAMLError(TOO_DEEP)
        if values > MAX_VALUES:
            raise yaml.YAMLError(f"it has over {MAX_VALUES:,} values, with its aliases written out")


def _as_typed(node: Any, keys: tuple[str, ...], is_text: IsText) -> Any:
    """A copy of the node, since an alias may be text in one place and a number in another."""
    if isinstance(node, yaml.ScalarNode):
        kind = node.tag.removeprefix(TAG)
        if kind not in ("str", "int", "float", "bool", "null", "timestamp", "value"):
            raise yaml.YAMLError(f"line {node.start_mark.line + 1} has the tag {kind}")
        is_misread = kind in ("int", "float") and OTHER_BASE.fullmatch(node.value)
        if is_misread or kind in ("timestamp", "value") or (kind != "null" and is_text(keys)):
            return _text(node)
        return node
    if node.tag not in (f"{TAG}seq", f"{TAG}map"):
        raise yaml.YAMLError(f"line {node.start_mark.line + 1} has the tag {node.tag}")
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_as_typed(item, keys, is_text) for item in node.value])
    pairs: dict[str, Any] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.YAMLError(f"line {line} has a key that is not a name")
        if key.value in pairs:
            raise yaml.YAMLError(f"line {line} has a duplicate key, {key.value}")
        if key.tag == f"{TAG}merge":
            pairs[key.value] = key, _as_typed(value, keys, is_text)
        else:
            pairs[key.value] = _text(key), _as_typed(value, (*keys, key.value), is_text)
    return yaml.MappingNode(node.tag, list(pairs.values()))


def _text(node: yaml.ScalarNode) -> yaml.ScalarNode:
    return yaml.ScalarNode(f"{TAG}str", node.value)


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
