"""How a run is carried out on this machine: what each `auto` comes to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from satlab.errors import SatlabError
from satlab.kernels.slots import PLAIN
from satlab.log import log
from satlab.runs.folder import open_run
from satlab.runs.job import Job
from satlab.runtime import hardware
from satlab.runtime.world import World
from satlab.spec.config import Precision
from satlab.spec.execution import Execution, wants_compiling
from satlab.spec.layout import Layout, choose_layout
from satlab.spec.memory import GB
from satlab.spec.plan import RunPlan
from satlab.spec.schedules import decay_start

MAX_VALIDATIONS = 20
VALIDATION_COST_SHARE = 0.1


@dataclass(frozen=True)
class Settings:
    device_name: str
    precision: Precision
    compile: bool
    layout: Layout
    val_every: int
    memory_remedy: str  # for the message if memory runs out
    host_share: float  # of the host's memory
    has_passes: bool = True  # false where a batch is never divided
    kernels: dict[str, str] = field(default_factory=dict)  # by mixer
    fallbacks: Sequence[str] = ()  # the parts that run in plain torch, and have a faster kernel
    shares_gpu: bool = False
    has_plugins: bool = False  # which may draw random numbers, or leave parameters unused
    avoids_cudnn: bool = False
    pinned_step: int | None = None  # whose checkpoint is never deleted
    keeps_final_optimizer: bool = False  # so that the run can be extended

    def __str__(self) -> str:
        parts = [self.device_name, self.precision, "compiled" if self.compile else "not compiled"]
        if self.has_passes:
            parts.append(str(self.layout))
        return ", ".join(parts)


def choose_precision(job: Job[RunPlan], device: torch.device) -> Precision:
    """A run that has begun keeps its precision, and an extension takes that of its parent."""
    config = job.plan.config
    if earlier := job.record():
        return earlier.precision
    if config.extend:
        return open_run(config.extend).read_record().precision
    asked = config.trainer.precision
    return hardware.best_precision(device) if asked == "auto" else asked


def choose_settings(
    job: Job[RunPlan],
    world: World,
    val_tokens: int,
    precision: Precision,
    kernels: dict[str, str],
    fallbacks: Sequence[str],
) -> Settings:
    plan, rank_info, device = job.plan, world.rank_info, world.device
    name = hardware.device_name(device)
    execution = Execution(
        on_gpu=device.type == "cuda",
        compiled=_should_compile(job, world),
        fast_mixers=frozenset(mixer for mixer, kernel in kernels.items() if kernel != PLAIN),
    )
    available = hardware.total_memory(device) * job.memory_share
    if device.type == "cpu":
        available /= rank_info.local_size
    layout = choose_layout(
        plan, precision == "bf16-mixed", rank_info.local_size, rank_info.nodes, available, execution
    )
    if world.watchdog and rank_info.size == 1 and plan.config.trainer.name != "auto":
        layout = replace(layout, strategy=plan.config.trainer.name)
    if layout.memory.state > available:
        raise SatlabError(
            f"Weights, gradients and optimiser state need {layout.memory.state / GB:.1f} GB on "
            f"each device, and {name} has {available / GB:.1f} GB. "
            "Use trainer=fsdp on more devices, or a smaller size."
        )
    if (needed := layout.memory.total(layout.micro)) > available:
        log.warning(
            f"Warning: this needs about {needed / GB:.1f} GB of the "
            f"{available / GB:.1f} GB here. If memory runs out, lower batch.micro or seq_len."
        )
    if plan.config.trainer.name == "auto" and rank_info.size > 1:
        log.info(
            f"trainer=auto picked {layout.strategy}: with the whole model on each device, a "
            f"micro-batch {'does not fit' if layout.shards > 1 else 'fits'} in "
            f"{available / GB:.1f} GB."
        )
    if padding := layout.ranks * layout.accumulation * layout.micro - plan.config.batch_sequences:
        log.info(
            f"Note: {layout.ranks} ranks at batch.micro={layout.micro} do not divide the "
            f"{plan.config.batch_sequences} sequences of a batch, so each step has {padding} more "
            "that are not scored. This costs time, and changes no result."
        )
    schedule, changes_result = plan.config.schedule, plan.plugins.keys() & {"optim", "objective"}
    # A plug-in may pass torch a mask of its own, under which cuDNN can give NaN.
    own_mixers = [name for name in plan.model.mixers if plan.model.plugin("mixer", name)]
    return Settings(
        device_name=name,
        precision=precision,
        compile=execution.compiled,
        layout=layout,
        val_every=_validation_interval(plan, val_tokens),
        memory_remedy=_memory_remedy(layout),
        host_share=job.host_share,
        kernels=kernels,
        fallbacks=fallbacks,
        shares_gpu=execution.on_gpu and job.memory_share < 1 and job.host_share < 1,
        has_plugins=bool(plan.model.plugins or changes_result),
        avoids_cudnn=bool(own_mixers or plan.model.whole) or "objective" in plan.plugins,
        pinned_step=decay_start(schedule, plan.steps) if schedule.name == "wsd" else None,
        keeps_final_optimizer=True,
    )


def _memory_remedy(layout: Layout) -> str:
    ways = []
    if layout.micro > 1:
        ways.append("a lower batch.micro")
    if not layout.recompute:
        ways.append("trainer.activation_checkpointing=true")
    ways.append("more trainer.devices" if layout.shards > 1 else "trainer=fsdp on several devices")
    return (
        f"These change no result, and the run resumes with them: {'; '.join(ways)}. "
        "Otherwise, lower seq_len or the size."
    )


def _should_compile(job: Job[RunPlan], world: World) -> bool:
    device, earlier = world.device, job.record()
    if earlier and earlier.hardware.get("device") == device.type:
        job = job.compiled_as(earlier)
    cores = torch.get_num_threads() * world.size
    if not wants_compiling(job.plan, device.type == "cuda", cores, job.compiles_on):
        return False
    if hardware.find_compiler(device):
        return True
    if job.plan.config.trainer.compile is True:
        raise SatlabError(
            "trainer.compile=true needs a compiler, and there is no "
            f"{hardware.COMPILER_NAMES[device.type]}. Install one, or use trainer.compile=false."
        )
    return False


def _validation_interval(plan: RunPlan, val_tokens: int) -> int:
    if plan.config.task_label:  # Its steps to a solution and its tuning are read off these points.
        return math.ceil(plan.steps / MAX_VALIDATIONS)
    if plan.config.val_every:
        return plan.config.val_every
    cost_in_steps = val_tokens / 3 / plan.config.batch.tokens  # no backward pass
    return math.ceil(max(plan.steps / MAX_VALIDATIONS, cost_in_steps / VALIDATION_COST_SHARE))
