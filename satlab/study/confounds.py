"""Find confounds: differences between two arms that the study did not set out to test."""

import json
from collections.abc import Collection, Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

from satlab.errors import SatlabError, suggest
from satlab.spec.config import RunConfig
from satlab.study.differences import (
    execution_differences,
    flatten,
    is_matched,
    model_of,
    other_differences,
)
from satlab.study.results import BITS, LOSS, Arm, Metric, Run

# The settings with which an evaluation was run. Its figures compare only where these agree.
EVAL_SETTINGS = ("limit", "shots", "items", "versions", "text")
# These are no keys of a config, and arms may still be meant to differ in them.
CIRCUMSTANCES = ("code", "eval", "device", "threads", "host_share", "libraries", "kernels")


class Confound(NamedTuple):
    key: str
    detail: str

    def __str__(self) -> str:
        return f"{self.key} ({self.detail})"


def find_confounds(
    arm: Arm, baseline: Arm, metric: Metric, tests: Collection[str]
) -> list[Confound]:
    """List what differs unintentionally. `arch`, `match` and the keys in `tests` are intended."""
    intended = {*tests, *_swept_apart(arm, baseline)}
    found = [
        *_settings(arm, baseline),
        *_tuning(arm, baseline),
        *_matching(arm, baseline, intended),
        *_circumstances(arm, baseline, metric),
    ]
    unintended = [
        confound for confound in found if not any(_covers(key, confound.key) for key in intended)
    ]
    return [*unintended, *_unaudited(arm, baseline)]


def check_tests(keys: Collection[str], configs: Iterable[RunConfig]) -> None:
    """Refuse a key under test that none of these arms could have."""
    known = {*RunConfig.model_fields, *CIRCUMSTANCES}
    for name, field in RunConfig.model_fields.items():
        known |= {f"{name}.{part}" for part in getattr(field.annotation, "model_fields", ())}
    known |= {key for key in keys if key.startswith("libraries.")}
    for config in configs if keys else ():
        for name in ("optim", "schedule", "objective", "task"):
            known |= {f"{name}.{option}" for option in getattr(config, name).options}
    if unknown := [key for key in keys if ".".join(key.split(".")[:2]) not in known]:
        raise SatlabError(
            *(f"tests names {key}, which is not a key. {suggest(key, known)}" for key in unknown)
        )


def _covers(intended: str, key: str) -> bool:
    if key == "match":  # a sweep over ways of matching does not mean to miss one
        return False
    if intended == "rung":
        return key.startswith(("size.", "budget."))
    is_budget = intended.startswith("budget") and key.startswith("budget")
    names = (key, key.replace(".options.", "."))
    return is_budget or any(f"{name}.".startswith(f"{intended}.") for name in names)


def _swept_apart(arm: Arm, baseline: Arm) -> set[str]:
    """Returns the keys of the grid in which the cells of the two arms differ."""
    apart = [
        {key for key in ours.cell.keys() & theirs.cell.keys() if ours.cell[key] != theirs.cell[key]}
        | (ours.cell.keys() ^ theirs.cell.keys())
        for ours, theirs in product(arm.roles, baseline.roles)
    ]
    return min(apart, key=len, default=set())


def _settings(arm: Arm, baseline: Arm) -> Iterator[Confound]:
    ours, theirs = (set(side.tuning.axes if side.tuning else ()) for side in (arm, baseline))
    for setting in other_differences(arm, baseline):
        if setting.key.replace(".options.", ".") not in ours | theirs:
            remark = ", not tuned" if setting.key == "optim.lr" else ""
            yield Confound(setting.key, setting.detail + remark)
    for key in sorted(ours ^ theirs):
        tuned, other = (arm, baseline) if key in ours else (baseline, arm)
        # Another optimiser may lack this rate, or have no weight decay.
        settings = {name.replace(".options.", "."): value for name, value in _keys(other).items()}
        if key.startswith("arch.options.") and not other.config.arch.target:
            continue  # Only a whole model has such an option.
        if settings.get(key) or not key.startswith("optim."):
            yield Confound(key, f"tuned only for {tuned.label}")


def _keys(arm: Arm) -> dict[str, Any]:
    return flatten(arm.config.model_dump(include={"optim"}))


def _unaudited(arm: Arm, baseline: Arm) -> Iterator[Confound]:
    """Flag parts that have not passed the audit, since one that sees the future always wins."""
    for side in (arm, baseline):
        has_plugins = bool(side.record.definition["model"].get("plugins"))
        if side.audit_gap and (has_plugins or any(audit.fault for audit in side.audits)):
            fault = "not" if model_of(side).whole else "parts that have not"
            yield Confound("audit", f"{side.label} has {fault} passed the audit")


def _tuning(arm: Arm, baseline: Arm) -> Iterator[Confound]:
    for side in (arm, baseline):
        if tuning := side.tuning:
            picking = {tuning.seed, *map(tuning.seed_of, tuning.trials)}
            for seed in sorted(picking.intersection(run.record.seed for run in side.runs)):
                yield Confound("seed", f"{seed} also picked the learning rate of {side.label}")


def _matching(arm: Arm, baseline: Arm, intended: Collection[str]) -> Iterator[Confound]:
    ours, theirs = arm.record, baseline.record
    depths = {len(side.definition["model"]["layers"]) for side in (ours, theirs)}
    by_depth = ours.match["measure"] == "layers" and len(depths) == 1
    is_resized = any(key.partition(".")[0] in ("size", "rung") for key in intended)
    if not is_matched(arm, baseline) and not by_depth and not is_resized:
        params = ours.params_non_embedding / theirs.params_non_embedding - 1
        flops = ours.counted_flops / theirs.counted_flops - 1
        yield Confound(
            "match", f"{params:+.1%} non-embedding parameters, {flops:+.1%} FLOPs per token"
        )
        return
    if _are_alike_whole_models(arm, baseline):
        return
    for side in (arm, baseline):
        match = side.record.match
        if abs(match["mismatch"]) > side.config.match.tolerance:
            detail = f"{match['mismatch']:+.1%} {match['measure']} against {match['reference']}"
            yield Confound("match", f"{side.label} has {detail}")


def _are_alike_whole_models(arm: Arm, baseline: Arm) -> bool:
    """Two that agree with each other need not agree with a reference that neither is."""
    ours, theirs = arm.record.match, baseline.record.match
    return (
        all(model_of(side).whole for side in (arm, baseline))
        and all(ours[key] == theirs[key] for key in ("measure", "reference"))
        and abs((1 + ours["mismatch"]) / (1 + theirs["mismatch"]) - 1) <= arm.config.match.tolerance
    )


def _circumstances(arm: Arm, baseline: Arm, metric: Metric) -> Iterator[Confound]:
    runs = [run for run in (*arm.runs, *baseline.runs) if run.record.step]
    records = [run.record for run in runs]
    if len({record.precision for record in records}) > 1:
        yield Confound("trainer.precision", "the runs mix float32 and bf16")
    codes = {code.source_sha256 for r in records for code in (r.code, *r.resumed_with)}
    if len(codes) > 1:
        yield Confound("code", f"{len(codes)} versions of satlab trained the runs")
    for library in sorted({name for record in records for name in record.plugin_libraries}):
        versions = {own for record in records for own in record.plugin_libraries.get(library, ())}
        if len(versions) > 1:
            yield Confound(f"libraries.{library}", " and ".join(sorted(versions)))
    if metric.is_of_speed:
        for setting in execution_differences(arm, baseline):
            yield Confound(setting.key, setting.detail)
    evaluated = (_eval_settings(run, metric) for run in runs)
    settings = {json.dumps(own, sort_keys=True) for own in evaluated if own}
    if len(settings) > 1:
        yield Confound("eval", f"measured with {' and with '.join(sorted(settings))}")


def _eval_settings(run: Run, metric: Metric) -> dict[str, Any]:
    finding = {} if metric.name in (LOSS, BITS) else run.evaluation(metric.name)
    return {key: finding[key] for key in EVAL_SETTINGS if key in finding}
