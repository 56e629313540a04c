"""A copy of the code as it is now, for jobs that start later."""

import importlib.util
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from satlab.errors import SatlabError
from satlab.files import PACKAGE, write_text
from satlab.runs.provenance import COMMIT_FILE, current_code
from satlab.runs.queue import launch_folder
from satlab.runs.task import Task
from satlab.spec.model import PluginSpec
from satlab.spec.plan import RunPlan
from satlab.spec.plugins import read_source

IGNORED = shutil.ignore_patterns("__pycache__", ".*")


def freeze(tasks: list[Task]) -> tuple[Path, list[Task]]:
    """A folder to put first on the jobs' Python path, and the tasks with their plug-ins in it."""
    folder = Path(tempfile.mkdtemp(dir=launch_folder(tasks[0].study, "code"))).absolute()
    shutil.copytree(PACKAGE, folder / "satlab", ignore=IGNORED)
    write_text(folder / COMMIT_FILE, current_code().commit or "")
    return folder, [_with_copied_plugins(task, folder) for task in tasks]


def _with_copied_plugins(task: Task, folder: Path) -> Task:
    plan = replace(task.plan, plugins={k: _copy(v, folder) for k, v in task.plan.plugins.items()})
    if isinstance(plan, RunPlan) and plan.model.plugins:
        from satlab.training.preflight import audit_once  # loads torch

        task.study.mkdir(parents=True, exist_ok=True)
        with suppress(SatlabError):  # the job then meets the same fault, and fails alone
            audit_once(
                plan, task.study, has_begun=task.record() is not None
            )  # now, since it reads the originals
        model = replace(plan.model, plugins=tuple(_copy(one, folder) for one in plan.model.plugins))
        plan = replace(plan, matched=replace(plan.matched, model=model))
    return replace(task, plan=plan)


def _copy(plugin: PluginSpec, folder: Path) -> PluginSpec:
    if not plugin.source_sha256:  # one of torch's or Lightning's own
        return plugin
    if plugin.source.endswith(".py"):
        copy = folder / f"plugin_{plugin.source_sha256}.py"
        write_text(copy, read_source(plugin.source))
        return replace(plugin, source=str(copy))
    package = importlib.util.find_spec(plugin.source.partition(".")[0])
    assert package
    for location in package.submodule_search_locations or ():
        shutil.copytree(location, folder / package.name, ignore=IGNORED, dirs_exist_ok=True)
    if not package.submodule_search_locations:
        shutil.copy(str(package.origin), folder)
    return plugin
