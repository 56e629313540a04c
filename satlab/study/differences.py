"""Every way in which two recorded arms differ: their models, their training and their execution."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from satlab.spec.model import SECTIONS, ModelSpec
from satlab.study.results import Arm

# Two arms that are each within the default 1% of a reference can be this far apart.
MATCHED_WITHIN = 0.0205
MEASURES = (
    "params", "params_non_embedding", "params_active", "params_active_non_embedding",
    "counted_flops",
)  # fmt: skip
KEYS = {"batch_tokens": "batch.tokens", "precision": "trainer.precision"}
HARDWARE = {
    "name": "device",
    "devices": "trainer.devices",
    "nodes": "trainer.num_nodes",
    "strategy": "trainer.name",
}


class Setting(NamedTuple):
    key: str
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        return f"{self.key} ({self.ours} against {self.theirs})"


def model_differences(arm: Arm, baseline: Arm) -> list[Setting]:
    """List how the solved models differ. The options of a part that one lacks count as off."""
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
    found = sizes if solved & {"d_model", "layers", "heads", "kv_heads", "d_ff"} else []
    if arm.record.data_fingerprint != baseline.record.data_fingerprint:
        sections: Any = {"data": True, "tokenizer": True}
        named = _differences(*(side.config.model_dump(include=sections) for side in sides))
        named = [setting for setting in named if setting.key != "data.workers"]
        found += named or [Setting("data", *(side.record.data_fingerprint for side in sides))]
    if any("base" in side.record.definition["model"] for side in sides):
        rules = (side.config.param.model_dump(exclude={"decay"}) for side in sides)
        found += _differences(*({"param": rule} for rule in rules))
    return [*found, *_differences(*map(_training_settings, sides))]


def execution_differences(arm: Arm, baseline: Arm) -> Iterator[Setting]:
    """List how the two were run differently, which decides speed and memory but no loss."""
    ours, theirs = _execution_settings(arm), _execution_settings(baseline)
    for key in ours:
        if key in theirs and (ours[key] != theirs[key] or len(ours[key]) > 1):
            yield Setting(key, *(" and ".join(sorted(side[key])) for side in (ours, theirs)))


def is_matched(arm: Arm, baseline: Arm) -> bool:
    """Whether the two agree in any count of parameters or of FLOPs per token."""
    ours, theirs = arm.record, baseline.record
    return any(
        abs(getattr(ours, measure) / getattr(theirs, measure) - 1) <= MATCHED_WITHIN
        for measure in MEASURES
    )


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
    settings = {
        KEYS.get(key, key): value for key, value in own if key not in ("model", "data", "steps")
    }
    if flops := arm.config.budget.flops:  # equal FLOPs mean unequal tokens
        return settings | {"budget.flops": flops}
    return settings | {"budget.tokens": arm.tokens}


def _model(arm: Arm) -> ModelSpec:
    return ModelSpec.from_dict(arm.record.definition["model"])


def _in_effect(arm: Arm, key: str, value: Any) -> Any:
    model = _model(arm)
    parts = {*model.mixers, model.stream}
    parts |= {name for layer in model.layers for name in (layer.ffn, layer.values)}
    parts -= {plugin.name for plugin in model.plugins}
    if parts & {"selective", "pool"}:
        parts.add("gate")
    section = key.partition(".")[0]
    return value if section not in SECTIONS or section in parts else "off"


def _model_settings(arm: Arm) -> dict[str, Any]:
    settings = asdict(_model(arm))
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
    ours, theirs = map(_flatten, sides)
    return [
        Setting(key, ours.get(key, "off"), theirs.get(key, "off"))
        for key in dict.fromkeys([*ours, *theirs])
        if ours.get(key) != theirs.get(key)
    ]


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = value
    return flat
