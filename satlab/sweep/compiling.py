"""Decide `trainer.compile=auto` for a whole sweep, whose runs share their compiled blocks.

The decision follows from the command and the machine, and not from what is left to do. So a sweep
that resumes rounds as an unbroken one does.
"""

from dataclasses import replace

from satlab.data.parallel import usable_cores
from satlab.launch.launcher import Launcher
from satlab.launch.ranks import count_gpus
from satlab.spec.execution import COMPILE_FROM_FLOPS, pays_to_compile
from satlab.spec.plan import RunPlan
from satlab.sweep.jobs import PlannedSweep
from satlab.sweep.search import least_trials


def with_compiling_decided(
    planned: PlannedSweep[RunPlan], launcher: Launcher
) -> PlannedSweep[RunPlan]:
    if any(job.plan.config.budget.seconds for job in planned.jobs):
        # Runs must train as they were timed, and the timing comes before their length is known.
        kinds = {"cuda"}
    elif not planned.is_sweep:
        return planned
    elif not launcher.is_local:  # Each job waits for the compiler, but all arms must run alike.
        largest = max(job.plan.flops for job in planned.jobs)
        kinds = {kind for kind, least in COMPILE_FROM_FLOPS.items() if largest >= least}
    else:
        runs, kinds = _fewest_runs(planned), set()
        if pays_to_compile(runs, False, usable_cores()):
            kinds.add("cpu")
        # Counting the GPUs loads torch, so it waits until the answer matters.
        if pays_to_compile(runs, True, 1) and pays_to_compile(runs, True, count_gpus() or 1):
            kinds.add("cuda")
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
