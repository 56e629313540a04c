"""Fill the table of results from a study's run folders, grouped by hash and never by label."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from satlab.errors import SatlabError, suggest
from satlab.files import digest
from satlab.runs.evaluations import saved_findings
from satlab.runs.folder import RunFolder
from satlab.runs.ledger import begun_seeds, last_known_status, note_diverged
from satlab.runs.record import SOLVED_AT, BaseRecord, RunRecord
from satlab.runs.study import list_runs
from satlab.runs.sweeps import LINE, Role, Sweep, label_in
from satlab.runs.timings import read_timings, work_key
from satlab.study.differences import flatten
from satlab.study.results import (
    ACCURACY,
    ALWAYS_SHOWN,
    BITS,
    LOSS,
    SOLVED,
    STEPS_TO_SOLVE,
    Arm,
    Metric,
    Results,
    Row,
    Run,
    Scale,
    tokens_of,
)

# Arms that agree in these keys follow one recipe, and may form a series over sizes and budgets.
RECIPE = {
    "arch", "match", "param", "data", "tokenizer", "optim", "schedule", "objective",
    "mask_documents", "z_loss",
}  # fmt: skip
WITH_SIZE = {"optim.lr", "optim.adam_lr", "data.max_tokens", "data.workers"}
# Branches share their steps of warm-up, which are then another share of each budget.
WITH_BUDGET = WITH_SIZE | {"schedule.warmup"}


def from_runs(study: Path, sweeps: Sequence[Sweep], metrics: Sequence[Metric] = ()) -> Results:
    """Read the runs' final losses and these metrics. The arms come in their sweeps' order."""
    roles = [role for sweep in reversed(sweeps) for role in sweep.roles]
    groups = _read_runs(study)
    records = [runs[0].record for runs in groups]
    trained = {record.arm_hash for record in records}
    tunings = (role.tuning for role in roles if role.tuning and role.arm_hash in trained)
    replaced = {old for own in tunings for old in own.superseded}
    gone = [role for sweep in reversed(sweeps) for role in sweep.retired]
    # The values that a retired arm had before its last tuning leave with it.
    replaced |= {old for role in gone if role.tuning for old in role.tuning.superseded}
    replaced -= {role.arm_hash for role in roles}
    names_of_gone = {role.arm_hash: role.label for role in gone if role.arm_hash not in replaced}
    for role in roles:
        names_of_gone.pop(role.arm_hash, None)
    left_out = replaced | names_of_gone.keys()
    labels = unique_labels([own for own in records if own.arm_hash not in left_out], sweeps)
    begun, timings = begun_seeds(study), read_timings(study)
    names = [LOSS, BITS, *(metric.name for metric in metrics if not metric.axis)]
    arms: list[Arm] = []
    superseded: list[Arm] = []
    retired: list[Arm] = []
    for record, runs in zip(records, groups, strict=True):
        own_roles = [role for role in roles if role.arm_hash == record.arm_hash]
        known = {
            seed: last_known_status(study, record.arm_hash, seed)
            for seed in begun.get(record.arm_hash, ())
        }
        rows = _rows(runs, own_roles, known, names)
        tokens = tokens_of(record)
        scale = Scale(float(tokens * record.counted_flops), record.params, tokens)
        label = (names_of_gone | labels).get(record.arm_hash, record.arm)
        arm = Arm(
            label, rows, scale, runs, own_roles, timing=timings.get(work_key(record.definition))
        )
        if record.arm_hash in replaced:
            superseded.append(arm)
        elif record.arm_hash in names_of_gone:
            retired.append(arm)
        else:
            arms.append(arm)
    if not arms:
        raise SatlabError(f"No arm that is still in the sweep file of {study} has a run yet.")
    arms.sort(key=lambda arm: roles.index(arm.roles[0]) if arm.roles else len(roles))
    for metric in metrics:
        _check_exists(metric, arms)
    series = dict(_series([arm for arm in arms if not arm.task]))  # A task has no scaling law.
    return Results(study, arms, series, sweeps, superseded=superseded, retired=retired)


def unique_labels(records: Sequence[BaseRecord], sweeps: Sequence[Sweep]) -> dict[str, str]:
    """Returns each arm's label by its hash. A label that arms share gets the hash added."""
    labels = {
        record.arm_hash: label_in(sweeps, record.arm_hash, record.arm)
        for record in sorted(records, key=lambda record: -record.seed)
    }
    uses = Counter(labels.values())
    return {key: label if uses[label] == 1 else f"{label}-{key}" for key, label in labels.items()}


def _read_runs(study: Path) -> list[list[Run]]:
    """Returns each arm's runs. A damaged run is an error, since leaving it out could mislead."""
    by_hash: defaultdict[str, dict[int, Run]] = defaultdict(dict)
    faults: list[str] = []
    for folder in list_runs(study):
        try:
            record = folder.read_record()
            _check_against_metrics(folder, record)
        except SatlabError as error:
            faults.append(f"{error} To compare without it, move its folder out of the study.")
            continue
        run = Run(folder, record)
        if record.status == "diverged":
            note_diverged(study, record.arm_hash, record.seed)
        twin = by_hash[record.arm_hash].setdefault(record.seed, run)
        if twin is not run:
            faults.append(
                f"{twin.folder.path} and {folder.path} are the same run. Move one out of the study."
            )
    if faults:
        raise SatlabError(*faults)
    records = [run.record for runs in by_hash.values() for run in runs.values()]
    if any(record.causal_flops for record in records):  # One study counts FLOPs in one way.
        for record in records:
            record.causal_flops = True
    return [[runs[seed] for seed in sorted(runs)] for runs in by_hash.values()]


def _check_against_metrics(folder: RunFolder, record: RunRecord) -> None:
    """Refuse a finished run whose two copies of its final losses differ, as after an edit."""
    if record.status != "finished":
        return
    last = _last_line(folder)
    if last.get("step", 0) < record.step:
        raise SatlabError(
            f"{folder.metrics.path} is cut short. The command that trained it mends it, and so "
            f"does `satlab train run={folder.path}`."
        )
    for key in ("step", LOSS, ACCURACY if record.task else BITS):
        if last.get(key) != getattr(record, key):
            raise SatlabError(
                f"{folder.path} contradicts itself: run.json has {key} {getattr(record, key)}, and "
                f"the last line of metrics.jsonl has {last.get(key)}. Restore the edited file."
            )


def _last_line(folder: RunFolder) -> dict[str, Any]:
    return next(iter(folder.metrics.read(most=2)[-1:]), {})


def _rows(
    runs: Sequence[Run], roles: Sequence[Role], begun: Mapping[int, str], metrics: Sequence[str]
) -> list[Row]:
    """Returns a row for each run, and for each seed that was planned or begun and has no folder."""
    rows = {seed: Row(seed, "not started", {}) for role in roles for seed in role.seeds}
    rows |= {seed: Row(seed, status, {}) for seed, status in begun.items()}
    for run in runs:
        values = {}
        if run.record.status == "finished":
            saved = (name for own in run.findings.values() for name in own.get("metrics", ()))
            names = [*metrics, *(name for name in saved if name.startswith(ALWAYS_SHOWN))]
            values = {name: value for name in names if (value := _final(run, name)) is not None}
        if run.record.task and run.record.is_done:
            values |= _task_results(run)
        rows[run.record.seed] = Row(run.record.seed, run.record.status, values)
    return [rows[seed] for seed in sorted(rows)]


def _task_results(run: Run) -> dict[str, float]:
    """A run that has diverged has not solved its task, and so it counts."""
    if (accuracy := run.record.test_accuracy) is None:
        return {SOLVED: 0.0}
    if accuracy < SOLVED_AT:
        return {SOLVED: 0.0, ACCURACY: accuracy}
    lines = run.folder.metrics.read("val_accuracy")
    steps = (line["step"] for line in lines if line["val_accuracy"] >= SOLVED_AT)
    return {SOLVED: 1.0, ACCURACY: accuracy, STEPS_TO_SOLVE: next(steps, run.record.steps)}


def _final(run: Run, metric: str) -> float | None:
    if metric in (LOSS, BITS):
        return getattr(run.record, metric)
    evaluated = run.evaluation(metric).get("metrics", {})
    if metric in evaluated and metric.startswith(ALWAYS_SHOWN):
        return evaluated.get(metric)
    return (evaluated | _last_line(run.folder)).get(metric)


def _check_exists(metric: Metric, arms: Sequence[Arm]) -> None:
    if metric.name in (LOSS, BITS) or any(metric.for_arm(arm) is not metric for arm in arms):
        return
    logged: set[str] = set()
    evaluated: set[str] = set()
    for run in (run for arm in arms for run in arm.runs):
        ends = run.folder.metrics.read(most=2)
        logged.update(*ends, *run.folder.metrics.read(metric.name, most=2))
        for finding in saved_findings(run.folder, run.record.step).values():
            evaluated.update(finding.get("metrics", ()))
        if metric.axis or run.record.status != "finished":
            if metric.name in logged:
                return
        elif ends and metric.name in ends[-1]:
            return
        if metric.name in evaluated and not metric.axis:
            return
    if metric.name in logged:
        raise SatlabError(f"No run logged {metric.name} at its last step. Add at.tokens=common.")
    if metric.name in evaluated:
        raise SatlabError(f"{metric.name} is from the end of each run. Leave at.{metric.axis} out.")
    lacking = [f"{arm.label} {why}." for arm in arms if (why := arm.why_lacking(metric.name))]
    raise SatlabError(
        f"No run has the metric {metric.name}. {suggest(metric.name, logged | evaluated)} "
        f"{' '.join(lacking) or '`satlab eval` saves more.'}"
    )


def _series(arms: Sequence[Arm]) -> Iterator[tuple[str, list[Arm]]]:
    """Yields the arms of each name and recipe that has runs at several sizes or budgets."""
    series: dict[tuple[str, str], list[Arm]] = {}
    for key, own in _by_recipe(arms, WITH_BUDGET).items():
        has_twins = len({arm.flops for arm in own}) < len(own)
        series |= _by_recipe(own, WITH_SIZE) if has_twins else {key: own}
    ladders = {key: own for key, own in series.items() if len({arm.flops for arm in own}) > 1}
    uses = Counter(name for name, _ in ladders)
    for (name, _), own in ladders.items():
        own.sort(key=lambda arm: arm.flops)
        yield name if uses[name] == 1 else f"{own[0].label} and larger", own


def _by_recipe(arms: Sequence[Arm], free: set[str]) -> dict[tuple[str, str], list[Arm]]:
    found = defaultdict(list)
    for arm in arms:
        name = arm.roles[0].name if arm.roles else arm.record.arm.partition(",")[0]
        if arm.roles and LINE in arm.roles[0].cell:  # A card's lines are no ladder.
            name = arm.label
        left_out = free.union(arm.tuning.axes if arm.tuning else ())
        recipe = flatten(arm.config.model_dump(mode="json", include=RECIPE)).items()
        kept = {key: own for key, own in recipe if key.replace(".options.", ".") not in left_out}
        found[name, digest(kept)].append(arm)
    return found
