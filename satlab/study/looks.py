"""looks.json: the design that each comparison had when it was first looked at.

Whoever adds seeds after seeing a result, or changes the plan, risks more false verdicts.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from satlab.errors import SatlabError
from satlab.files import read_json, write_json

LOOKS_FORMAT = 1
LOOKS_FILE = "looks.json"
REMEDY = "Move it away. satlab then cannot tell whether the study grew after a comparison."

Design = dict[str, Any]  # `seeds` that were planned, or the `plan` that adds them


def first_designs(study: Path, now: Mapping[str, Design]) -> dict[str, Design]:
    """Each pair's design at its first look. A pair that is new gets the one that it has `now`."""
    with suppress(OSError):  # A study may be read-only, with its report written elsewhere.
        (study / ".locks").mkdir(exist_ok=True)
        with FileLock(study / ".locks" / "looks.lock"):
            content = _read(study)
            if now.keys() - content["pairs"].keys():
                content["pairs"] = {**now, **content["pairs"]}
                write_json((study / LOOKS_FILE).resolve(), content)
    return {**now, **_read(study)["pairs"]}


def has_changed(first: Design, now: Design) -> bool:
    if "seeds" in first and "seeds" in now:
        return not set(now["seeds"]) <= set(first["seeds"])
    return first != now


def _read(study: Path) -> dict[str, Any]:
    """The whole file, so that adding a pair keeps anything that a user has put there."""
    if not (path := study / LOOKS_FILE).exists():
        return {"format": LOOKS_FORMAT, "pairs": {}}
    content = read_json(path, LOOKS_FORMAT, REMEDY)
    pairs = content.get("pairs")
    if not isinstance(pairs, dict) or not all(isinstance(one, dict) for one in pairs.values()):
        raise SatlabError(f"{path} is damaged. {REMEDY}")
    return content
