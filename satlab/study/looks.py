"""Look at a study's verdicts, and record in looks.json the design that each pair had at first.

Whoever adds seeds after seeing a result, or changes the plan, risks more false verdicts.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from satlab.errors import SatlabError
from satlab.files import read_json, write_json
from satlab.runs.sweeps import Sweep
from satlab.study.baselines import pairing_of, planned_pairs
from satlab.study.from_runs import read_results
from satlab.study.results import Metric
from satlab.study.verdicts import Comparison, Verdict, reach_verdicts

LOOKS_FORMAT = 1
LOOKS_FILE = "looks.json"
REMEDY = "Move it away. satlab then cannot tell whether the study grew after a comparison."

Design = dict[str, Any]  # `seeds` that were planned, or the `plan` that adds them


def look(study: Path, sweep: Sweep) -> list[Verdict]:
    """Returns the verdict so far of each planned pair that has runs, and records this look."""
    results = read_results(study, [sweep])
    (comparison,) = reach_verdicts(results, pairing_of(results, planned_pairs(sweep)), [Metric()])
    record_look(comparison)
    return comparison.verdicts


def record_look(comparison: Comparison) -> list[Verdict]:
    """Record the look, and return the verdicts whose design has changed since their first one."""
    if not comparison.results.is_recorded:  # Only a hash tells a pair again at a later look.
        return []
    seen = {"/".join(sorted(v.hashes)): v for v in comparison.verdicts if v.interval}
    now = {key: _design(verdict) for key, verdict in seen.items()}
    first = _first_designs(comparison.results.path, now)
    return [verdict for key, verdict in seen.items() if _has_changed(first[key], now[key])]


def _design(verdict: Verdict) -> Design:
    plan = verdict.plan
    if plan and plan.seeds is not None:
        return {"plan": [plan.seeds.start, plan.min, plan.max, plan.margin]}
    return {"seeds": sorted(verdict.arm.statuses.keys() & verdict.baseline.statuses.keys())}


def _first_designs(study: Path, now: Mapping[str, Design]) -> dict[str, Design]:
    """Returns each pair's design at its first look. A new pair is stored as it is `now`."""
    with suppress(OSError):  # A study may be read-only, with its report written elsewhere.
        (study / ".locks").mkdir(exist_ok=True)
        with FileLock(study / ".locks" / "looks.lock"):
            content = _read(study)
            if now.keys() - content["pairs"].keys():
                content["pairs"] = {**now, **content["pairs"]}
                write_json((study / LOOKS_FILE).resolve(), content)
    return {**now, **_read(study)["pairs"]}


def _has_changed(first: Design, now: Design) -> bool:
    if "seeds" in first and "seeds" in now:
        return not set(now["seeds"]) <= set(first["seeds"])
    return first != now


def _read(study: Path) -> dict[str, Any]:
    """Read the whole file, so that adding a pair keeps anything that a user has put there."""
    if not (path := study / LOOKS_FILE).exists():
        return {"format": LOOKS_FORMAT, "pairs": {}}
    content = read_json(path, LOOKS_FORMAT, REMEDY)
    pairs = content.get("pairs")
    if not isinstance(pairs, dict) or not all(isinstance(d, dict) for d in pairs.values()):
        raise SatlabError(f"{path} is damaged. {REMEDY}")
    return content
