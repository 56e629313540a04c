"""Every setting in which an arm differs from its baseline."""

from collections import Counter
from dataclasses import asdict
from typing import Any, NamedTuple

from satlab.spec.model import SECTIONS, ModelSpec
from satlab.study.arms import Arm

# Two arms that are each within the default 1% of a reference can be this far apart.
MATCHED_WITHIN = 0.0205
MEASURES = (
    "params", "params_non_embedding", "params_active", "params_active_non_embedding",
    "counted_flops",
)  # fmt: skip
KEYS = {"batch_tokens": "batch.tokens", "precision": "trainer.precision"}


class Setting(NamedTuple):
    key: str
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        return f"{self.key} ({self.ours} against {self.theirs})"


def model_differences(arm: Arm, baseline: Arm) -> list[Setting]:
    """The differences between the solved models. A part that one lacks has no options there."""
    return [
        Setting(
            one.key, _in_effect(arm, one.key, one.ours), _in_effect(baseline, one.key, one.theirs)
        )
        for one in _differences(_model_settings(arm), _model_settings(baseline))
    ]


def other_differences(arm: Arm, baseline: Arm) -> list[Setting]:
    """The differences in the size that each was fitted to, in the data and in the training."""
    sides = (arm, baseline)
    solved = {one.key for one in model_differences(arm, baseline)}
    sizes = _differences(
        *({"size": side.config.size.model_dump(exclude={"preset"})} for side in sides)
    )
    found = sizes if solved & {"d_model", "layers", "heads", "kv_heads", "d_ff"} else []
    if arm.first.data_fingerprint != baseline.first.data_fingerprint:
        wanted: Any = {"data": True, "tokenizer": True}
        named = _differences(*(side.config.model_dump(include=wanted) for side in sides))
        named = [one for one in named if one.key != "data.workers"]
        found += named or [Setting("data", *(side.first.data_fingerprint for side in sides))]
    if any("base" in side.first.definition["model"] for side in sides):
        rules = (side.config.param.model_dump(exclude={"decay"}) for side in sides)
        found += _differences(*({"param": one} for one in rules))
    return [*found, *_differences(*map(_training_settings, sides))]


def _training_settings(arm: Arm) -> dict[str, Any]:
    own = arm.first.definition.items()
    settings = {
        KEYS.get(key, key): value for key, value in own if key not in ("model", "data", "steps")
    }
    if flops := arm.config.budget.flops:  # equal FLOPs mean unequal tokens
        return settings | {"budget.flops": flops}
    return settings | {"budget.tokens": arm.tokens}


def is_matched(arm: Arm, baseline: Arm) -> bool:
    """Whether the two agree in any count of parameters or of FLOPs per token."""
    ours, theirs = arm.first, baseline.first
    return any(
        abs(getattr(ours, measure) / getattr(theirs, measure) - 1) <= MATCHED_WITHIN
        for measure in MEASURES
    )


def _model(arm: Arm) -> ModelSpec:
    return ModelSpec.from_dict(arm.first.definition["model"])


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
