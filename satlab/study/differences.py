"""How two recorded arms differ: in their models, their training and their execution."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from satlab.runs.places import split_name
from satlab.spec.model import SECTIONS, ModelSpec
from satlab.study.results import Arm

# Two arms that are each within the default 1% of a reference can be this far apart.
MATCHED_WITHIN = 0.0205
EMBEDDINGS_WITHIN = 0.1  # of the smaller model's parameters
WITH_EMBEDDINGS = ("params", "params_active", "counted_flops")
MEASURES = (*WITH_EMBEDDINGS, "params_non_embedding", "params_active_non_embedding")
KEYS = {"batch_tokens": "batch.tokens", "precision": "trainer.precision"}
HARDWARE = {
    "name": "device",
    "devices": "trainer.devices",
    "nodes": "trainer.num_nodes",
    "strategy": "trainer.name",
}


class Setting(NamedTuple):
    """A key in which two arms differ, with the arm's value and the baseline's."""

    key: str
    ours: Any
    theirs: Any

    @property
    def detail(self) -> str:
        return f"{self.ours} against {self.theirs}"

    def __str__(self) -> str:
        return f"{self.key} ({self.detail})"


def model_differences(arm: Arm, baseline: Arm) -> list[Setting]:
    """List how the solved models differ. The options of a part that one lacks count as off."""
    if model_of(arm).whole or model_of(baseline).whole:
        sides = [_whole_settings(arm), _whole_settings(baseline)]
        if sides[0]["class"] != sides[1]["class"]:  # All else would differ too, and say nothing.
            sides = [{key: side[key] for key in ("class", "vocab_size")} for side in sides]
        return _differences(*sides)
    return [
        Setting(key, _in_effect(arm, key, ours), _in_effect(baseline, key, theirs))
        for key, ours, theirs in _differences(_model_settings(arm), _model_settings(baseline))
    ]


def other_differences(arm: Arm, baseline: Arm) -> list[Setting]:
    """List the differences in the size that each was fitted to, in the data and in the training."""
    sides = (arm, baseline)
    solved = {setting.key for setting in model_differences(arm, baseline)}
    sizes = _differences(
        *({"size": side.config.size.model_dump(exclude={"preset"})} for side in sides)
    )
    is_whole = any(model_of(side).whole for side in sides)
    found = sizes if is_whole or solved & {"d_model", "layers", "heads", "kv_heads", "d_ff"} else []
    if arm.record.data_fingerprint != baseline.record.data_fingerprint:
        sections: Any = {"data": True, "tokenizer": True}
        named = _differences(*(side.config.model_dump(include=sections) for side in sides))
        named = [setting for setting in named if setting.key != "data.workers"]
        found += named or [Setting("data", *(side.record.data_fingerprint for side in sides))]
    if any("base" in side.record.definition["model"] for side in sides):
        rules = (side.config.param.model_dump(exclude={"decay"}) for side in sides)
        found += _differences(*({"param": rule} for rule in rules))
    return [*found, *_differences(*map(_training_settings, sides)), *_budgets(arm, baseline)]


def _budgets(arm: Arm, baseline: Arm) -> list[Setting]:
    """Equal FLOPs or text mean unequal tokens. Across tokenizers, equal tokens mean nothing."""
    sides = (arm, baseline)
    if _shared_budget(arm, baseline) or have_equal_time(arm, baseline):
        return []
    if arm.tokens != baseline.tokens and any(side.config.budget.seconds for side in sides):
        return [Setting("budget.seconds", *map(_time_of, sides))]
    if not differ_in_tokenizer(arm, baseline):
        if any(side.config.budget.flops for side in sides):
            return _differences(*({"budget.flops": side.config.budget.flops} for side in sides))
        return _differences(*({"budget.tokens": side.tokens} for side in sides))
    return [
        Setting(f"budget.{key}", f"{ours:.3g}", f"{theirs:.3g}")
        for key, (ours, theirs) in _unequal_spending(arm, baseline).items()
    ]


def _shared_budget(arm: Arm, baseline: Arm) -> str | None:
    ours, theirs = arm.config.budget, baseline.config.budget
    if ours.seconds or theirs.seconds:
        return None
    if ours.flops and ours.flops == theirs.flops:
        return "flops"
    return "bytes" if ours.bytes and ours.bytes == theirs.bytes else None


def have_equal_time(arm: Arm, baseline: Arm) -> bool:
    """Whether the two were timed in turn, and take the same time to within a step."""
    ours, theirs = arm.timing, baseline.timing
    if not ours or not theirs or ours.sitting != theirs.sitting:
        return False
    apart = arm.record.steps * ours.step_seconds - baseline.record.steps * theirs.step_seconds
    return abs(apart) <= max(ours.step_seconds, theirs.step_seconds)


def timing_error(arm: Arm, baseline: Arm) -> float:
    """The relative half-width of the 95% interval of the ratio of their steps' times."""
    return math.hypot(*(side.timing.error for side in (arm, baseline) if side.timing))


def _time_of(arm: Arm) -> str:
    if not (timing := arm.timing):
        return "not timed"
    return f"{arm.record.steps * timing.step_seconds:.3g} s in timing {timing.sitting}"


def _unequal_spending(arm: Arm, baseline: Arm) -> dict[str, tuple[float, float]]:
    spent = {"bytes": (arm.text_bytes, baseline.text_bytes), "flops": (arm.flops, baseline.flops)}
    return {
        key: (ours, theirs)
        for key, (ours, theirs) in spent.items()
        if ours and theirs and abs(ours / theirs - 1) > MATCHED_WITHIN
    }


def unequal_spending(arm: Arm, baseline: Arm) -> list[str]:
    """Time is only measured, and two tokenizers cannot have both equal text and equal compute."""
    if arm.tokens != baseline.tokens and have_equal_time(arm, baseline):
        return [f"equal time to within {timing_error(arm, baseline):.1%}"]
    if not differ_in_tokenizer(arm, baseline):
        return []
    return [
        f"{ours / theirs:.2f} times the {'text' if key == 'bytes' else 'FLOPs'}"
        for key, (ours, theirs) in _unequal_spending(arm, baseline).items()
    ]


def differ_in_tokenizer(arm: Arm, baseline: Arm) -> bool:
    ours, theirs = arm.record.tokenizer_sha256, baseline.record.tokenizer_sha256
    return ours != theirs if ours and theirs else arm.config.tokenizer != baseline.config.tokenizer


def execution_differences(arm: Arm, baseline: Arm) -> Iterator[Setting]:
    """List how the two were run differently, which decides speed and memory but no loss."""
    ours, theirs = _execution_settings(arm), _execution_settings(baseline)
    for key in ours:
        if key in theirs and (ours[key] != theirs[key] or len(ours[key]) > 1):
            yield Setting(key, *(" and ".join(sorted(side[key])) for side in (ours, theirs)))


def is_matched(arm: Arm, baseline: Arm, measures: Iterable[str] = MEASURES) -> bool:
    """Whether the two agree in any count of parameters or of FLOPs per token."""
    ours, theirs = arm.record, baseline.record
    return any(
        abs(getattr(ours, measure) / getattr(theirs, measure) - 1) <= MATCHED_WITHIN
        for measure in measures
    )


def unequal_embeddings(arm: Arm, baseline: Arm) -> list[str]:
    """A match that leaves out the embeddings and the head gives an arm larger ones for free."""
    if not is_matched(arm, baseline) or is_matched(arm, baseline, WITH_EMBEDDINGS):
        return []
    records = (arm.record, baseline.record)
    ours, theirs = (record.params - record.params_non_embedding for record in records)
    slack = EMBEDDINGS_WITHIN * min(record.params for record in records)
    if differ_in_tokenizer(arm, baseline) or abs(ours - theirs) <= slack:
        return []
    return [f"{ours / theirs:.2f} times the embedding parameters"]


def same_validation(arm: Arm, baseline: Arm) -> tuple[bool, bool]:
    """Returns whether the two are scored on the same tokens, and whether on the same text."""
    ours, theirs = arm.record, baseline.record
    if ours.definition.get("mask_documents") != theirs.definition.get("mask_documents"):
        return False, False
    text = ours.val_text_fingerprint
    same_text = bool(text) and text == theirs.val_text_fingerprint
    return ours.val_fingerprint == theirs.val_fingerprint, same_text


def _training_settings(arm: Arm) -> dict[str, Any]:
    own = arm.record.definition.items()
    return {
        KEYS.get(key, key): value for key, value in own if key not in ("model", "data", "steps")
    }


def model_of(arm: Arm) -> ModelSpec:
    return ModelSpec.from_dict(arm.record.definition["model"])


def _in_effect(arm: Arm, key: str, value: Any) -> Any:
    model = model_of(arm)
    parts = {*model.mixers, model.stream}
    parts |= {name for layer in model.layers for name in (layer.ffn, layer.values)}
    parts -= {plugin.name for plugin in model.plugins}
    if parts & {"selective", "pool"}:
        parts.add("gate")
    section = key.partition(".")[0]
    return value if section not in SECTIONS or section in parts else "off"


def _whole_settings(arm: Arm) -> dict[str, Any]:
    model = model_of(arm)
    if not model.whole:
        return {"class": "satlab's transformer", "vocab_size": model.vocab_size}
    plugin, roles = model.plugins[0], ("embeddings", "matrices", "vectors")
    return {
        "class": plugin.class_name,
        "source_sha256": (plugin.source_sha256 or "")[:10],
        "vocab_size": model.vocab_size,
        "options": plugin.options,
        "roles": {role: ", ".join(getattr(model.whole, role)) or None for role in roles},
    }


def _model_settings(arm: Arm) -> dict[str, Any]:
    settings = asdict(model_of(arm))
    layers = settings["layers"]
    del settings["base"]  # which follows from `param`
    for field in layers[0]:
        uses = Counter(layer[field] for layer in layers)
        mix = " + ".join(f"{number} x {value}" for value, number in uses.items())
        settings[field] = layers[0][field] if len(uses) == 1 else mix
    if len(set(mixers := [layer["mixer"] for layer in layers])) > 1:
        settings["mixer"] = " ".join(mixers)  # placements of one set differ in nothing but order
    plugins = {
        plugin["name"]: {
            "source_sha256": (plugin["source_sha256"] or "")[:10],
            "class": plugin["class_name"],
            "sets_own_values": plugin["sets_own_values"] or None,
            **plugin["options"],
        }
        for plugin in settings["plugins"]
    }
    return settings | {"layers": len(layers), "plugins": plugins}


def _execution_settings(arm: Arm) -> dict[str, set[str]]:
    """Returns every value that each setting has had, over the arm's runs and their resumptions."""
    ways: defaultdict[str, set[str]] = defaultdict(set)
    for run in (run for run in arm.runs if run.record.step):
        record, config = run.record, run.folder.read_config()
        found: list[tuple[str, object]] = [
            ("libraries.torch", record.libraries.get("torch")),
            ("trainer.kernels", config.trainer.kernels),
            ("callbacks", ", ".join(config.callbacks) or "none"),
            ("logger", config.logger.name),
            ("val_every", config.val_every or "auto"),
            *((f"kernels.{part}", name) for part, used in record.kernels.items() for name in used),
        ]
        for way in record.executions:
            found += way.items()
        for machine in (record.hardware, *record.resumed_on):
            found += [(key, machine[name]) for name, key in HARDWARE.items() if name in machine]
        for key, value in found:
            ways[key].add(str(value).lower() if isinstance(value, bool) else str(value))
    return dict(ways)


def _differences(*sides: dict[str, Any]) -> list[Setting]:
    ours, theirs = map(flatten, sides)
    return [
        Setting(key, *_without_shared_folders([ours.get(key, "off"), theirs.get(key, "off")]))
        for key in dict.fromkeys([*ours, *theirs])
        if ours.get(key) != theirs.get(key)
    ]


def _without_shared_folders(values: list[Any]) -> list[Any]:
    """A report goes with its study, and must not tell where the author's files lie."""
    paths = [value for value in values if isinstance(value, str) and value.startswith("/")]
    shared = os.path.commonpath([split_name(path)[0] for path in paths]) if paths else ""
    if shared == "/":
        return [split_name(value)[1] if value in paths else value for value in values]
    return [os.path.relpath(value, shared) if value in paths else value for value in values]


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = value
    return flat
