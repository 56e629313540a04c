"""The command that tunes a study's untuned arms, and then adds seeds until it has decided."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from satlab.runs.folder import CONFIG_FILE
from satlab.runs.places import hide_in_override
from satlab.runs.sweeps import Sweep
from satlab.spec.config import DECAY, RATE_KEYS
from satlab.spec.definition import NOT_DEFINING
from satlab.study.allowance import differ_in_optimiser, why_untuned
from satlab.study.baselines import planned_pairs
from satlab.study.differences import flatten
from satlab.study.results import LOSS, Arm, Results
from satlab.study.verdicts import Verdict

MOST_SEEDS = 12
SWEEP_FILE = "settle.yaml"


class Settlement(NamedTuple):
    command: str
    sweep_file: str | None = None  # its text, if the arms came from no one sweep that can tune


def settle(results: Results, verdicts: Sequence[Verdict], folder: Path) -> Settlement | None:
    """It starts a new study on new seeds, since these have been seen. `folder` gets any file."""
    if not (untuned := list(filter(_can_be_settled, verdicts))):
        return None
    name = results.path.name
    keys: dict[str, object] = {"study": f"{name}-tuned", "tune": "true"}
    if (runs_dir := str(results.path.parent)) != "runs":
        keys["runs_dir"] = runs_dir
    keys["seeds.first"] = 1 + max(seed for arm in results.arms for seed in arm.statuses)
    keys["seeds.max"] = max(verdict.plan.max if verdict.plan else MOST_SEEDS for verdict in untuned)
    if margin := next((v.margin for v in untuned if v.metric.name == LOSS), None):
        keys["seeds.margin"] = f"{margin:g}"
    for sweep in reversed(results.sweeps):
        if (baseline := _baseline_in(sweep, untuned)) is not None:
            keys |= {"seeds.baseline": baseline} if baseline else {}
            dropped = [*keys, *(DECAY for v in untuned if differ_in_optimiser(v.both))]
            words = [word for word in shlex.split(sweep.command) if _is_kept(word, dropped)]
            return Settlement(shlex.join([*words, *(f"{k}={v}" for k, v in keys.items())]))
    start = untuned[0].baseline
    words = ["satlab", "train", f"--config={start.runs[0].folder.path / CONFIG_FILE}"]
    words += [f"{key}={value}" for key, value in ({"sweep": folder / SWEEP_FILE} | keys).items()]
    return Settlement(shlex.join(words), _sweep_file(start, untuned, results.path))


def _can_be_settled(verdict: Verdict) -> bool:
    """Tuning is for the end of a run, so no command settles a comparison at an earlier point."""
    if verdict.is_on_task and not why_untuned(verdict.both, verdict.metric):
        return False  # Both have had their whole search.
    is_stuck = verdict.needs_trials and any(a.tuning and a.tuning.is_frozen for a in verdict.both)
    return bool(verdict.untuned or is_stuck) and verdict.is_comparable and not verdict.metric.axis


def _baseline_in(sweep: Sweep, verdicts: Sequence[Verdict]) -> str | None:
    """Returns the baseline with which this sweep would make all the comparisons, which is empty
    if that is its own. A sweep over rates cannot make them, since it would not tune those."""
    swept = {*sweep.tests, *(key for role in sweep.roles for key in role.cell)}
    if any(re.fullmatch(RATE_KEYS, key) for key in swept):
        return None
    names = (name for role in verdicts[0].baseline.roles for name in (role.name, role.label))
    for name in ("", *names):
        pairs = planned_pairs(sweep.model_copy(update={"baseline": name or sweep.baseline}))
        if all(verdict.hashes in pairs for verdict in verdicts):
            return name
    return None


def _is_kept(word: str, replaced: Sequence[str] = ()) -> bool:
    key = word.lstrip("+").partition("=")[0]
    return key not in (*replaced, "seed") and not re.fullmatch(RATE_KEYS, key)


def _sweep_file(start: Arm, verdicts: Sequence[Verdict], study: Path) -> str:
    """Write each arm as the overrides that lead to it from the stored config of `start`."""
    names: dict[tuple[str, ...], str] = {}  # Arms that differ only in their rates become one.

    def name_of(arm: Arm) -> str:
        label = ",".join(part for part in arm.label.split(",") if _is_kept(part))
        unused = label if label not in names.values() else arm.label
        return names.setdefault(tuple(dict.fromkeys(_overrides(start, arm))), unused)

    baseline = name_of(start)
    pairs = dict.fromkeys((name_of(verdict.arm), name_of(verdict.baseline)) for verdict in verdicts)
    content = {
        "arms": {
            name: [hide_in_override(line, study) for line in overrides]
            for overrides, name in names.items()
        },
        "baseline": baseline,
        "pairs": [[own, base] for own, base in pairs if base not in (baseline, own)],
    }
    return yaml.safe_dump(content, sort_keys=False)


def _overrides(start: Arm, arm: Arm) -> Iterator[str]:
    ours, theirs = (flatten(side.config.model_dump(mode="json")) for side in (arm, start))
    has_own_rates = any(ours.get(key) != theirs.get(key) for key in ("optim.name", "optim.target"))
    for key in dict.fromkeys([*ours, *theirs]):
        is_idle = any(f"{key}.".startswith(f"{idle}.") for idle in NOT_DEFINING - {"arch.name"})
        is_searched = re.fullmatch(RATE_KEYS, key) and not has_own_rates
        if is_idle or is_searched or ours.get(key) == theirs.get(key):
            continue
        entry = re.match(r".*\.(options|plugins|sources)\.[^.]+", key)
        if entry and not any(f"{own}.".startswith(f"{entry[0]}.") for own in ours):
            yield f"~{entry[0]}"
        else:
            yield f"++{key}={json.dumps(ours.get(key))}"
