"""Decide which fast kernels a run may rely on."""

import time
from functools import partial

from satlab.kernels import check, experts
from satlab.kernels.check import PLAIN, KernelCheck, check_kernel
from satlab.log import log
from satlab.model import Transformer
from satlab.model.kernels import NO_KERNELS
from satlab.runtime.world import World
from satlab.spec.config import Precision
from satlab.spec.plan import RunPlan


def choose_kernels(plan: RunPlan, world: World, precision: Precision) -> dict[str, str]:
    """The kernel of each mixer, and of any experts.

    Every rank checks its own device, and all take the same decision.
    """
    config, spec, offered = plan.config, plan.model, check.kernels_for(world.device)
    sizes = (config.seq_len, config.mask_documents)
    checks = {name: partial(check_kernel, offered, spec, name, *sizes) for name in spec.mixers}
    if spec.has_experts:
        checks[experts.PART] = partial(experts.check_experts, spec)
    if offered == NO_KERNELS or config.trainer.kernels == "torch":
        return dict.fromkeys(checks, PLAIN)
    log.info("Checking the fast kernels against plain torch.")
    began, chosen = time.monotonic(), {}
    for name, run_check in checks.items():
        own = run_check(world.device, precision)
        result = next((other for other in world.gather_objects(own) if other.fault), own)
        if result.fault:
            log.warning(_warning(result))
        chosen[name] = result.used
    listed = ", ".join(f"{kernel} for {name}" for name, kernel in chosen.items())
    log.info(f"Kernels: {listed} ({time.monotonic() - began:.0f} s).")
    return chosen


def use_kernels(model: Transformer, chosen: dict[str, str], world: World) -> None:
    offered = check.kernels_for(world.device)
    model.kernels = {mixer: offered for mixer, kernel in chosen.items() if kernel != PLAIN}
    if experts.GROUPED in chosen.values():
        experts.use_grouped_products(model)


def _warning(failed: KernelCheck) -> str:
    return (
        f"WARNING: the {failed.kernel} kernel of {failed.mixer} is NOT used: {failed.fault}.\n"
        f"WARNING: {failed.mixer} runs in plain torch. Its losses are right, but it is slower, "
        f"so do not compare this arm by time. {failed.cure}"
    )
