"""Decide `trainer.compile=auto` for a whole sweep, whose runs share their compiled blocks.

The decision follows from the command and the machine, and not from what is left to do. So a sweep
that resumes rounds as an unbroken one does.
"""

from dataclasses import replace

from satlab.data.parallel import usable_cores
from satlab.launch.launcher import Launcher
from satlab.launch.ranks import count_gpus
from satlab.spec.execution import pays_to_compile
from satlab.spec.plan import RunPlan
from satlab.sweep.jobs import PlannedSweep
from satlab.sweep.search import least_trials


def with_compiling_decided(
    planned: PlannedSweep[RunPlan], launcher: Launcher
) -> PlannedSweep[RunPlan]:
    if any(job.plan.config.budget.seconds for job in planned.jobs):
        # Runs must train as they were timed, and the timing comes before their length is known.
        kinds = {"cuda"}
    elif planned.is_sweep and launcher.is_local:
        runs, kinds = _fewest_runs(planned), set()
        if pays_to_compile(runs, False, usable_cores()):
            kinds.add("cpu")
        # Counting the GPUs loads torch, so it waits until the answer matters.
        if pays_to_compile(runs, True, 1) and pays_to_compile(runs, True, count_gpus() or 1):
            kinds.add("cuda")
    else:
        return planned
    return replace(
        planned, jobs=[replace(job, compiles_on=frozenset(kinds)) for job in planned.jobs]
    )


def _fewest_runs(planned: PlannedSweep[RunPlan]) -> list[RunPlan]:
    """The first seeds, and the trials that no search can do without."""
    runs = [job.plan for job in planned.jobs]
    if planned.tune and not planned.tune.carry:
        for job in {job.arm_key: job for job in planned.jobs}.values():
            if keys := len(planned.axes[job.arm]):
                runs += [job.plan] * least_trials(keys, is_guided=False)
    return runs
