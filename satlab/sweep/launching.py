"""Hand a round of tasks to its launcher."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from satlab.config.compose import Composer
from satlab.config.launchers import has_hydra_settings, launch_with_hydra, own_launcher
from satlab.launch import cluster
from satlab.launch.job import run_task
from satlab.launch.rank import log_fault, status_of
from satlab.launch.slurm import SlurmLauncher
from satlab.log import is_printing, to_terminal
from satlab.runs.task import Task
from satlab.training.run import set_aside_all


def launch(composer: Composer, given: Sequence[Task]) -> Counter[str]:
    """Returns how many ended in each way."""
    launcher, tasks = own_launcher(composer), list(given)
    if cluster.is_requeued():
        tasks = [task.without_fresh() for task in tasks]
    if not isinstance(launcher, SlurmLauncher):  # which first looks for them in its queue
        tasks = set_aside_all(tasks)
    if launcher:
        return launcher.launch(tasks)
    job = partial(_run_job, tasks, is_printing())
    if has_hydra_settings(composer):
        return Counter(launch_with_hydra(composer, job, len(tasks), tasks[0].study / ".hydra"))
    return Counter(map(job, range(len(tasks))))


def _run_job(tasks: list[Task], prints: bool, number: int) -> str:
    """One job's failure does not stop the others. Hydra may call this in another process."""
    with to_terminal() if prints else nullcontext():
        try:
            return status_of(run_task(tasks[number], f"\n[{number + 1}/{len(tasks)}] "))
        except Exception as error:
            log_fault(error)
            return "failed"
