"""How a model's blocks are run. It changes their speed and memory, and no result."""

from collections.abc import Sequence
from dataclasses import dataclass

from satlab.spec.model import ModelSpec
from satlab.spec.plan import RunPlan

# Any model is likely to win back a minute of compiling in this many FLOPs on each device.
COMPILE_FROM_FLOPS = {"cpu": 1e14, "cuda": 3e16}
# On a CPU, compiling fuses the norms, RoPE and activations, whose time goes by the size of the
# residual stream and not by FLOPs. The saving was 7e-8 s on a Zen 3, and 2e-8 s on a Zen 5 in bf16.
CORE_SECONDS_SAVED = 4e-8  # for each number of the stream, in each layer
COMPILER_START_SECONDS, FULL_BLOCK_SECONDS, OTHER_BLOCK_SECONDS = 15, 6, 20
CORE_FLOPS = 20e9  # A rough rate of a small model on one core, for estimates.


@dataclass(frozen=True)
class Execution:
    on_gpu: bool
    compiled: bool
    fast_mixers: frozenset[str] = frozenset()  # those that do not run in plain torch


EAGER_ON_CPU = Execution(on_gpu=False, compiled=False)


def wants_compiling(
    plan: RunPlan, on_gpu: bool, cores: int = 1, compiles_on: frozenset[str] | None = None
) -> bool:
    """What `trainer.compile` comes to. Without its sweep's `compiles_on`, a run is judged alone."""
    asked = plan.config.trainer.compile
    if asked != "auto":
        return asked is True
    if compiles_on is not None:
        return ("cuda" if on_gpu else "cpu") in compiles_on
    return pays_to_compile([plan], on_gpu, 1 if on_gpu else cores)


def pays_to_compile(runs: Sequence[RunPlan], on_gpu: bool, devices: int) -> bool:
    """Whether these runs end sooner if compiled, on so many GPUs or cores.

    The devices share the work, but each waits for the compiler.
    """
    least = COMPILE_FROM_FLOPS["cuda" if on_gpu else "cpu"]
    models = {(run.model, run.config.seq_len) for run in runs}
    flops = [run.flops for run in runs]
    if max(flops) >= least or sum(flops) / devices >= least * len(models):
        return True
    if on_gpu or not all(_is_quick_to_compile(model) for model, _ in models):
        return False
    numbers = sum(run.tokens * run.model.depth * run.model.d_model for run in runs)
    mixers = [layer.mixer for model, _ in models for layer in set(model.layers)]
    cost = sum(FULL_BLOCK_SECONDS if mixer == "full" else OTHER_BLOCK_SECONDS for mixer in mixers)
    return CORE_SECONDS_SAVED * numbers / devices >= COMPILER_START_SECONDS + cost


def _is_quick_to_compile(model: ModelSpec) -> bool:
    """Streams and experts are compiled in many pieces, and a plug-in may not compile at all."""
    return model.stream == "plain" and not model.has_experts and not model.plugins


def planned_on_gpu(plan: RunPlan) -> Execution:
    """What a run does on a GPU that has a compiler, and whose kernels pass their checks."""
    fast = plan.model.mixers if plan.config.trainer.kernels == "auto" else ()
    return Execution(True, wants_compiling(plan, on_gpu=True), frozenset(fast))
