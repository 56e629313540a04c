"""The learning rate, as a pure function of the step."""

import math
from collections.abc import Callable
from functools import partial
from typing import assert_never

from satlab.errors import SatlabError
from satlab.spec.config import Schedule
from satlab.spec.model import PluginSpec
from satlab.spec.plugins import blamed_on, generator_rewinds, load_target

TRIED_STEPS = 1000
MAX_REHEARSED_STEPS = 10**5


def schedule_function(schedule: Schedule, plugin: PluginSpec | None) -> Callable[[int, int], float]:
    """The function gives the share of the peak rate at `step`, which counts from 1 to `steps`."""
    if schedule.name == "cosine" or schedule.name == "wsd":
        return partial(rate_factor, schedule)
    if schedule.name == "custom":
        assert plugin
        return partial(_custom_factor, plugin)
    assert_never(schedule.name)


def rate_factor(schedule: Schedule, step: int, steps: int) -> float:
    """A linear warm-up, then the peak until the decay starts, then a fall to the floor."""
    warmup, start = warmup_steps(schedule, steps), decay_start(schedule, steps)
    if step <= warmup:
        return step / warmup
    if step <= start:
        return 1.0
    progress, floor = (step - start) / (steps - start), schedule.floor or 0.0
    if schedule.shape == "sqrt":
        return floor + (1 - floor) * (1 - math.sqrt(progress))
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


def _custom_factor(plugin: PluginSpec, step: int, steps: int) -> float:
    with blamed_on(plugin, f"failed at step {step} of {steps}"):
        factor = float(load_target(plugin)(step, steps, **plugin.options))
    if not 0 <= factor < math.inf:
        raise SatlabError(
            f"{plugin.class_name} gives {factor} at step {step} of {steps}. A schedule gives the "
            "share of optim.lr, which is 0 or more."
        )
    return factor


def check_custom_schedule(plugin: PluginSpec, steps: int) -> None:
    """Find a fault at any stage before the run starts, and refuse a schedule that keeps state.

    Its rates would depend on the jobs that came before in the process, and on any resuming.
    """
    _custom_factor(plugin, 1, steps)  # It may import a library that it draws from.
    rewinds = generator_rewinds()  # Training seeds the generators at every step.

    def factor_at(step: int) -> float:
        for rewind in rewinds:
            rewind()
        return _custom_factor(plugin, step, steps)

    tried = [*range(1, steps, max(1, steps // TRIED_STEPS)), steps]
    factors = {step: factor_at(step) for step in tried}
    # A count of calls may show only once it has gone as far as a run would take it.
    for step in range(1, min(steps, MAX_REHEARSED_STEPS) + 1):
        _custom_factor(plugin, step, steps)
    for step in reversed(tried):
        for again in (factor_at(step), factor_at(step)):
            if again != factors[step]:
                raise SatlabError(
                    f"{plugin.class_name} gives {factors[step]} at step {step} of {steps}, and "
                    f"then {again} at the same step. A schedule may keep nothing between calls. "
                    "Compute it from the step, and draw only from the global generators."
                )


def warmup_steps(schedule: Schedule, steps: int) -> int:
    return _share(schedule.warmup or 0.0, steps)


def decay_start(schedule: Schedule, steps: int) -> int:
    """The last step at the peak rate."""
    decay = steps if schedule.decay is None else _share(schedule.decay, steps)
    return max(warmup_steps(schedule, steps), steps - decay)


def _share(fraction: float, steps: int) -> int:
    # Rounded first, since 0.07 * 100 is a little over 7.
    return math.ceil(round(fraction * steps, 6))
