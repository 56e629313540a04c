"""Lift what earlier releases stored to today's format. No other module tests a run for its age.

A record in format 1 may lack its executions, its audit and its kernels. Such a run holds only
the file that defines a plug-in, and knows it by the hash of its plain text.
"""

import glob
import hashlib
import json
import os
import re
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from satlab.errors import SatlabError
from satlab.log import ON_STDERR, log
from satlab.runs.copies import list_copies, own_file
from satlab.runs.trust import file_of, remember
from satlab.spec.config import RATE_KEYS, RunConfig
from satlab.spec.matching import FLOPS_MEASURES
from satlab.spec.model import PluginCode, PluginSpec
from satlab.spec.modules import is_library
from satlab.spec.plugin_code import file_digest, read_code, read_file

COPYING_SECONDS = 0.5  # Files that were copied together differ in age by less than this.


def lift_config(stored: Any) -> Any:
    """Drop the keys for rules that format 1 stores, and add those that an override may name."""
    if not isinstance(stored, dict) or "arch" not in stored:
        return stored
    stored.pop("plugin_rules", None)
    data, trainer = stored.get("data"), stored.get("trainer")
    sources = data.get("sources") if isinstance(data, dict) else None
    for section in (data, *(sources.values() if isinstance(sources, dict) else ())):
        if isinstance(section, dict):
            section.pop("rules", None)
    if isinstance(trainer, dict):
        trainer.setdefault("kernels", "auto")
    if isinstance(budget := stored.get("budget"), dict):
        stored["budget"] = {"bytes": None, "seconds": None} | budget
    return stored


def lift_record(stored: dict[str, Any], read_config: Callable[[], RunConfig]) -> dict[str, Any]:
    """Fill in what format 1 left unsaid. Its hash and its results stay as they are."""
    if stored["format"] > 1:
        return stored
    lifted = stored | {"format": 2, "command": "distill" if "stage" in stored else "train"}
    if lifted["command"] != "train":
        return lifted
    # It counted masked work by default, and not because anyone chose the papers' convention.
    lifted["causal_flops"] = True
    lifted["params_active"] = stored.get("params_active") or stored.get("params")
    if isinstance(match := stored.get("match"), dict) and "FLOPs" in str(match.get("measure")):
        lifted["match"] = match | {"measure": FLOPS_MEASURES["causal" in match["measure"]]}
    if "executions" in stored:
        return lifted
    config = read_config()
    asked = {
        "batch.micro": config.batch.micro or "auto",
        "trainer.activation_checkpointing": config.trainer.activation_checkpointing,
        "trainer.compile": config.trainer.compile,
    }
    # The audit of a run without executions covered only some of its model's layers.
    audit = "skipped" if not config.audit else "partial" if config.arch.plugins else "passed"
    kernels = {mixer: ["torch"] for mixer in config.arch.kept_mixers}
    return {"executions": [asked], "audit": {"outcome": audit}, "kernels": kernels} | lifted


def has_trained(run: Path, plugin: PluginSpec) -> bool:
    """Only their age can tell whether the modules that the plug-in imports are as they were."""
    assert plugin.code
    if not (copy := own_file(run, plugin.name)).is_file():
        return False
    files, trained = plugin.code.modules, file_digest(read_file(copy).text)
    # A package may only pass the class on. Then the copy is of one of its modules.
    candidates = [plugin.code.entry] if plugin.source.endswith(".py") else list(files)
    same = [module for module in candidates if file_digest(files[module].text) == trained]
    others = [Path(file.path) for module, file in files.items() if module not in same]
    return bool(same) and all(_is_older(path, copy) for path in others if path.exists())


def _is_older(path: Path, than: Path) -> bool:
    """A file that was moved or unpacked into place keeps the time at which it was written."""
    own, other = path.stat(), than.stat()
    return max(own.st_mtime - other.st_mtime, own.st_ctime - other.st_ctime) < COPYING_SECONDS


def choose_hash(code: PluginCode, recorded: Collection[str]) -> str:
    """A hash in format 1 covers comments, so a study may know the same code by several."""
    plain = {hashlib.sha256(file.text.encode()).hexdigest() for file in code.modules.values()}
    return min(plain.intersection(recorded) or recorded)


def code_of_copy(run: Path, name: str, source: str) -> PluginCode:
    """The run's one file, with the modules that it imports as they are now."""
    copy, code = own_file(run, name), None
    with suppress(SatlabError):  # The original, unlike a copy, can import from its own package.
        current = read_code(name, source)
        digests = {file_digest(file.text) for file in current.modules.values()}
        if file_digest(read_file(copy).text) in digests:
            code = current
    code = code or read_code(name, str(copy))
    if imports := sorted(code.modules.keys() - {code.entry}):
        log.warning(
            f"Warning: {run} has no copy of {', '.join(imports)}, so it gets today's code.",
            extra=ON_STDERR,
        )
    return code


def was_named(run: Path, name: str, target: str) -> bool:
    """Format 1 has no list of named plug-ins, but a run's lock says who trained it, and where."""
    source, file = target.rpartition(":")[0], file_of(target)
    if name in list_copies(run) or not file or file.is_relative_to(run.resolve().parent):
        return False
    key = "-".join(run.resolve().name.rsplit("-", 2)[1:])
    owner = run.resolve().parent / ".locks" / f"{key}.owner"
    with suppress(OSError, ValueError, SatlabError):
        is_here = f" on {socket.gethostname()}\n" in owner.read_text()
        is_own = source.endswith(".py") or not is_library(source)
        is_same = file_digest(read_file(file).text) == file_digest(own_file(run, name).read_text())
        if is_here and is_own and is_same and owner.stat().st_uid == os.getuid():
            remember(target)
            return True
    return False


def lift_study(stored: dict[str, Any], study: Path) -> dict[str, Any]:
    """Format 1 took the best value of a grid, one key at a time, or ran a plan untuned.

    Either way its arms keep their values, so that the same command still finds their runs.
    """
    if stored["format"] > 1:
        return stored
    for sweep in stored["sweeps"]:
        for role in sweep["roles"]:
            if role.get("tuning"):
                role["tuning"] = _lift_tuning(role["tuning"], _definition(study, role["arm_hash"]))
            elif sweep.get("plan") and not role.get("held_back"):
                role["tuning"] = {"axes": {}, "seed": 0, "values": {}, "is_frozen": True}
    return stored | {"format": 2}


def _definition(study: Path, arm_hash: str) -> dict[str, Any]:
    for path in study.glob(f"[!.]*-{glob.escape(arm_hash)}/run.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            return dict(json.loads(path.read_bytes())["definition"])
    return {}


def _lift_tuning(first: dict[str, Any], definition: dict[str, Any]) -> dict[str, Any]:
    stages = [first, *first.get("further", ())]
    chosen = {stage.get("key", "optim.lr"): stage["rate"] for stage in stages}
    axes, held, best_loss = {}, {}, None
    for key, stage in zip(chosen, stages, strict=True):
        values = [value for value, _ in stage["trials"]]
        step = 2 if values[0] else values[1]
        axes[key] = {"start": chosen[key], "step": step, "is_linear": not values[0]}
        # A stage took over the best trial of the one before, which had held its key at that value.
        held[key] = next((at for at, loss in stage["trials"] if loss == best_loss), chosen[key])
        best_loss = dict(stage["trials"])[chosen[key]]
    trials: list[dict[str, Any]] = []
    for key, stage in zip(chosen, stages, strict=True):
        for value, loss in stage["trials"]:
            trial = {
                "values": held | {key: value},
                "is_short": stage["steps"] != definition.get("steps"),
                "status": "diverged" if loss is None else "finished",
                "loss": loss,
                "steps": stage["steps"],
            }
            if all(trial["values"] != earlier["values"] for earlier in trials):
                trials.append(trial)
        held[key] = chosen[key]
    optim = definition.get("optim", {})
    keys = [f"optim.{name}" for name, value in (optim | optim.get("options", {})).items() if value]
    return {
        "axes": axes,
        "seed": first["seed"],
        "fixed": [key for key in keys if re.fullmatch(RATE_KEYS, key) and key not in axes],
        "trials": [] if first.get("carried_from") else trials,
        "values": chosen,
        "started_from": first.get("carried_from"),
        "is_carried": bool(first.get("carried_from")),
        "is_frozen": True,
    }
