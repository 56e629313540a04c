"""How a run is carried out on this machine: what each `auto` comes to."""

import math
from dataclasses import dataclass, field, replace

import torch

from satlab.errors import SatlabError
from satlab.kernels.check import PLAIN
from satlab.runs.folder import open_run
from satlab.runtime import hardware
from satlab.runtime.world import World
from satlab.spec.config import Precision
from satlab.spec.execution import Execution, wants_compiling
from satlab.spec.layout import Layout, choose_layout
from satlab.spec.memory import GB
from satlab.spec.plan import Plan
from satlab.training.task import LanguageTask

MAX_VALIDATIONS = 20
VALIDATION_COST_SHARE = 0.1


@dataclass(frozen=True)
class Settings:
    device_name: str
    precision: Precision
    compile: bool
    layout: Layout
    val_every: int
    has_passes: bool = True  # false where a batch is never divided
    kernels: dict[str, str] = field(default_factory=dict)  # by mixer
    host_share: float = 1.0  # of the host's memory

    def __str__(self) -> str:
        compiled = "compiled" if self.compile else "not compiled"
        passes = f", {self.layout}" * self.has_passes
        return f"{self.device_name}, {self.precision}, {compiled}{passes}"


def choose_precision(task: LanguageTask, device: torch.device) -> Precision:
    """A run that has begun keeps its own, and an extension that of the run it extends."""
    config = task.plan.config
    if earlier := task.record():
        return earlier.precision
    if config.extend:
        return open_run(config.extend).read_record().precision
    asked = config.trainer.precision
    return hardware.best_precision(device) if asked == "auto" else asked


def choose_settings(
    task: LanguageTask, world: World, val_tokens: int, precision: Precision, kernels: dict[str, str]
) -> Settings:
    plan, place, device = task.plan, world.place, world.device
    name = hardware.device_name(device)
    execution = Execution(
        on_gpu=device.type == "cuda",
        compiled=_should_compile(plan, device),
        fast_mixers=frozenset(mixer for mixer, kernel in kernels.items() if kernel != PLAIN),
    )
    available = hardware.total_memory(device) * task.memory_share
    if device.type == "cpu":
        available /= place.local_size
    layout = choose_layout(
        plan, precision == "bf16-mixed", place.local_size, place.nodes, available, execution
    )
    if world.watchdog and place.size == 1 and plan.config.trainer.name != "auto":
        layout = replace(layout, strategy=plan.config.trainer.name)
    if layout.memory.state > available:
        raise SatlabError(
            f"Weights, gradients and optimiser state need {layout.memory.state / GB:.1f} GB on "
            f"each device, and {name} has {available / GB:.1f} GB. "
            "Use trainer=fsdp on more devices, or a smaller size."
        )
    if (needed := layout.memory.total(layout.micro)) > available:
        print(
            f"Warning: this needs about {needed / GB:.1f} GB of the "
            f"{available / GB:.1f} GB here. If memory runs out, lower batch.micro or seq_len."
        )
    if plan.config.trainer.name == "auto" and place.size > 1:
        print(
            f"trainer=auto picked {layout.strategy}: with the whole model on each device, a pass "
            f"{'does not fit' if layout.shards > 1 else 'fits'} in {available / GB:.1f} GB."
        )
    if padding := layout.ranks * layout.accumulation * layout.micro - plan.config.batch_sequences:
        print(
            f"Note: {layout.ranks} ranks at batch.micro={layout.micro} do not divide the "
            f"{plan.config.batch_sequences} sequences of a batch, so each step has {padding} more "
            "that are not scored. This costs time, and changes no result."
        )
    return Settings(
        device_name=name,
        precision=precision,
        compile=execution.compiled,
        layout=layout,
        val_every=plan.config.val_every or _validation_interval(plan, val_tokens),
        kernels=kernels,
        host_share=task.host_share,
    )


def _should_compile(plan: Plan, device: torch.device) -> bool:
    has_compiler = hardware.find_compiler(device) is not None
    if plan.config.trainer.compile is True and not has_compiler:
        raise SatlabError(
            "trainer.compile=true needs a compiler, and there is no "
            f"{hardware.compiler_names(device)}. Install one, or use trainer.compile=false."
        )
    return has_compiler and wants_compiling(plan, on_gpu=device.type == "cuda")


def _validation_interval(plan: Plan, val_tokens: int) -> int:
    cost_in_steps = val_tokens / 3 / plan.config.batch.tokens  # no backward pass
    return math.ceil(max(plan.steps / MAX_VALIDATIONS, cost_in_steps / VALIDATION_COST_SHARE))
