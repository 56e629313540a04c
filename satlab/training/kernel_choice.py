"""Decide which fast kernels a run may rely on."""

import time

from satlab.kernels import check
from satlab.kernels.check import PLAIN, KernelCheck, check_kernel
from satlab.log import log
from satlab.model.kernels import NO_KERNELS, Kernels
from satlab.runtime.world import World
from satlab.spec.config import Precision
from satlab.spec.plan import RunPlan


def choose_kernels(plan: RunPlan, world: World, precision: Precision) -> dict[str, str]:
    """Each mixer's kernel. Every rank checks its own device, and all take the same decision."""
    config, offered = plan.config, check.kernels_for(world.device)
    if offered == NO_KERNELS or config.trainer.kernels == "torch":
        return dict.fromkeys(plan.model.mixers, PLAIN)
    log.info("Checking the fast kernels against plain torch.")
    began, chosen = time.monotonic(), {}
    for mixer in plan.model.mixers:
        own = check_kernel(
            offered,
            plan.model,
            mixer,
            config.seq_len,
            config.mask_documents,
            world.device,
            precision,
        )
        result = next((one for one in world.gather_objects(own) if one.fault), own)
        if result.fault:
            log.warning(_warning(result))
        chosen[mixer] = result.used
    listed = ", ".join(f"{kernel} for {mixer}" for mixer, kernel in chosen.items())
    log.info(f"Kernels: {listed} ({time.monotonic() - began:.0f} s).")
    return chosen


def kernels_by_mixer(chosen: dict[str, str], world: World) -> dict[str, Kernels]:
    offered = check.kernels_for(world.device)
    return {mixer: offered for mixer, kernel in chosen.items() if kernel != PLAIN}


def _warning(failed: KernelCheck) -> str:
    return (
        f"WARNING: the {failed.kernel} kernel of {failed.mixer} is NOT used: {failed.fault}.\n"
        f"WARNING: {failed.mixer} runs in plain torch. Its losses are right, but it is slower, "
        f"so do not compare this arm by time. {failed.cure}"
    )
