"""What the runs that exist already mean for a command that trains."""

import argparse
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from satlab.config.compose import Composer
from satlab.config.overrides import take_text
from satlab.data.cache import find_prepared
from satlab.data.corpus import Corpus
from satlab.errors import SatlabError
from satlab.log import log
from satlab.runs.folder import CONFIG_FILE, RECORD_FILE, RunFolder, open_run
from satlab.runs.study import list_runs
from satlab.runs.task import Task
from satlab.spec.config import RunConfig
from satlab.spec.plan import RunPlan, make_plan


def starting_point(
    arguments: argparse.Namespace,
) -> tuple[Path | None, list[str], RunFolder | None]:
    """The stored config, if any; the overrides; and the run that `run=` names."""
    resumed, overrides = take_text(arguments.overrides, "run")
    extended, _ = take_text(overrides, "extend")
    if not (named := resumed or extended):
        return arguments.config, overrides, None
    if arguments.config or (resumed and extended):
        raise SatlabError("run=, extend= and --config each say where to start. Give only one.")
    folder = open_run(named)
    study = folder.path.resolve().parent
    beside = [f"runs_dir={study.parent}", f"study={study.name}"]
    return folder.path / CONFIG_FILE, [*beside, *overrides], folder if resumed else None


def check_same_run(task: Task, folder: RunFolder) -> None:
    if task.folder().path.resolve() != folder.path.resolve():
        changed = task.differences(folder.read_record())
        raise SatlabError(
            f"This would not be the run in {folder.path}: it differs in "
            f"{', '.join(changed) or 'its folder'}. To start from that run's settings, use "
            f"--config {folder.path / CONFIG_FILE}"
        )


def data_of_stored_run(
    arguments: argparse.Namespace, config_file: Path | None, plans: list[RunPlan]
) -> list[Corpus]:
    """`run=` and `extend=` go on with the run's own tokens, whatever has become of their source."""
    keys = {re.split(r"[.=]", line.lstrip("+~"))[0] for line in arguments.overrides}
    if arguments.config or not config_file or keys & RunConfig.DATA_KEYS:
        return []
    if not (config_file.parent / RECORD_FILE).exists():
        return []
    fingerprint = RunFolder(config_file.parent).read_any_record().data_fingerprint
    corpus = find_prepared(plans[0].config, fingerprint)
    return [corpus] * len(plans) if corpus else []


def name_runs_on_other_data(tasks: Sequence[Task]) -> None:
    """After an edit to a corpus, the same command is another run, which starts from step 0."""
    for study in dict.fromkeys(task.study for task in tasks if task.study.is_dir()):
        for folder in list_runs(study, may_be_empty=True):
            try:
                record = folder.read_any_record()
            except SatlabError:  # Whatever needs that run says what is wrong with it.
                continue
            if record.is_done or any(task.arm_hash == record.arm_hash for task in tasks):
                continue
            same_seed = (task for task in tasks if task.seed == record.seed)
            if any(one.differences(record) == ["data"] and not one.record() for one in same_seed):
                log.warning(
                    f"Warning: {folder.path} stopped at step {record.step:,}, with the same "
                    "settings and other data. This is a new run. To resume that one instead: "
                    f"{shlex.join(['satlab', 'train', f'run={folder.path}'])}"
                )


def as_it_began(task: Task[RunPlan], composer: Composer) -> Task[RunPlan]:
    """A plug-in's run from the first release goes on under the rules that it began with."""
    config = task.plan.config
    if not task.plan.model.plugins or config.plugin_rules == 1 or config.fresh or config.extend:
        return task
    if task.record() or not any(task.study.glob("*-seed*")):
        return task
    reference = composer.reference(config.match.reference)
    try:
        plan = make_plan(config.model_copy(update={"plugin_rules": 1}), reference)
    except SatlabError:  # Then no such run can exist.
        return task
    if not (earlier := replace(task, plan=plan)).record():
        return task
    log.warning(
        f"Warning: {earlier.folder().path} began with plugin_rules=1, which overwrites a part's "
        "own initial values and charges it for idle experts. It goes on that way. Use another "
        "study for the corrected arm."
    )
    return earlier
