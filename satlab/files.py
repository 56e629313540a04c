"""Writing files that a kill cannot leave half done, and reading versioned ones."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ValidationError

from satlab.errors import SatlabError

PACKAGE = Path(__file__).parent
MAX_DEPTH = 32  # of nested lists and mappings, in any JSON or YAML file
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"

Model = TypeVar("Model", bound=BaseModel)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path` and rename, so that readers see the old content or all of the new."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)


def sync_folder(folder: Path) -> None:
    """Make its names reach the disk, before something is deleted that they replace."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json_bytes(content))


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


def parse_json(content: bytes) -> Any:
    """Raises ValueError for nesting that Python itself, or later code, could not follow."""
    try:
        value = json.loads(content)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        nested = (section.values() if isinstance(section, dict) else section for section in level)
        level = [item for items in nested for item in items if isinstance(item, dict | list)]
        if not level:
            return value
    raise ValueError(TOO_DEEP)


def read_json(path: Path, newest_format: int, remedy: str) -> dict[str, Any]:
    """Read a JSON object with a `format` field. `remedy` says what to do if it is damaged."""
    try:
        content: dict[str, Any] = parse_json(path.read_bytes())
        check_format(path, content["format"], newest_format)
    except FileNotFoundError:
        raise SatlabError(f"{path} is missing. {remedy}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise SatlabError(f"{path} is damaged ({error}). {remedy}") from None
    return content


def read_validated(path: Path, schema: type[Model], newest_format: int, remedy: str) -> Model:
    try:
        return schema.model_validate(read_json(path, newest_format, remedy))
    except ValidationError:
        raise SatlabError(f"{path} is damaged. {remedy}") from None


def check_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise SatlabError(
            f"{path} has format {found}, and this satlab reads up to {newest}. Upgrade satlab."
        )


def digest(content: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def bundled(folder: str) -> Path:
    """`conf` or `sweeps`: inside the package in a wheel, beside it in a checkout."""
    return PACKAGE / folder if (PACKAGE / folder).is_dir() else PACKAGE.parent / folder
