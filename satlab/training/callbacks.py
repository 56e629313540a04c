"""Lightning callbacks from outside satlab. They are no part of an arm, so they may only watch."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as SavesCheckpoints
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves

from satlab.errors import SatlabError
from satlab.model.draws import global_seed, named_seed
from satlab.runtime.checkpoints import Checkpoint, Content
from satlab.spec.model import PluginSpec
from satlab.spec.plan import BasePlan
from satlab.spec.plugins import blamed_on, load_target
from satlab.training.optimizer_state import check_storable
from satlab.training.sharding import local, whole

# satlab validates, saves and clears gradients by itself, so Lightning never calls these.
NEVER_CALLED = (
    "on_validation_batch_start", "on_validation_batch_end", "on_before_zero_grad",
    "on_save_checkpoint", "on_load_checkpoint",
)  # fmt: skip
HOOKS = [name for name in vars(Callback) if name.startswith("on_") and name != "on_exception"]


class Guarded(Callback):
    """Passes each hook on to a user's callback, and stops the run if that changes the training."""

    def __init__(self, plugin: PluginSpec, seed: int) -> None:
        self.plugin, self.seed = plugin, named_seed(seed, f"callbacks/{plugin.name}")
        make = load_target(plugin)
        # A stored config could name any class of any library, with any arguments.
        is_other_class = isinstance(make, type) and not issubclass(make, Callback)
        with blamed_on(plugin, "could not be built"), global_seed(self.seed):
            self.inner: Any = None if is_other_class else make(**plugin.options)
        if not isinstance(self.inner, Callback) or isinstance(self.inner, SavesCheckpoints):
            raise SatlabError(
                f"{plugin.class_name} in {plugin.source} must be a lightning.pytorch.Callback, "
                "and not one that saves checkpoints."
            )
        for hook in (*HOOKS, "setup"):
            if getattr(type(self.inner), hook) is getattr(Callback, hook):
                continue
            if hook in NEVER_CALLED:
                raise SatlabError(
                    f"{plugin.class_name} has the hook {hook}, which satlab never calls. Use "
                    "on_train_batch_end, on_validation_end or state_dict."
                )
            setattr(self, hook, self._guarded(hook))

    @property
    def state_key(self) -> str:
        return self.plugin.name

    def _guarded(self, hook: str) -> Callable[..., None]:
        def call(trainer: Trainer, module: LightningModule, *others: Any, **named: Any) -> None:
            before, modes = _fingerprint(module), {part: part.training for part in module.modules()}
            seed = named_seed(self.seed, f"{trainer.global_step}/{hook}")
            with (
                blamed_on(self.plugin, "failed"),
                torch.compiler.set_stance("force_eager"),
                global_seed(seed, trainer.strategy.root_device),  # apart from training's draws
            ):
                getattr(self.inner, hook)(trainer, module, *others, **named)
            for part, was_training in modes.items():
                part.training = was_training
                if isinstance(part, FSDPModule) and hook != "on_before_backward":
                    part.reshard()  # after a forward pass of the callback's own
            if _fingerprint(module) != before:
                raise SatlabError(
                    f"{self.plugin.class_name}.{hook} changed the weights, the gradients, a "
                    "part's options or the optimiser. A callback is not part of an arm, so it may "
                    "only watch. Make it a custom optimiser, schedule or objective."
                )

        return call


def _fingerprint(module: LightningModule) -> str:
    """A summary of all that training depends on. It is text, since NaN then equals itself."""
    optimizers = module.trainer.optimizers
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    weights = [parameter for group in groups for parameter in group["params"]]
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    remembered = tree_leaves([list(optimizer.state.values()) for optimizer in optimizers])
    tensors = [*weights, *gradients, *module.buffers(), *remembered]
    sums = defaultdict(list)  # by device, so that each device is waited for once
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            sums[tensor.device].append(local(tensor).detach().sum(dtype=torch.float32))
    settings = [{k: value for k, value in group.items() if k != "params"} for group in groups]
    options = [
        value
        for child in module.children()
        for part in child.modules()
        for value in vars(part).values()
        if isinstance(value, int | float | str)
    ]
    is_trained = [parameter.requires_grad for parameter in weights]
    totals = [torch.stack(own).tolist() for own in sums.values()]
    return repr([totals, settings, options, is_trained])


def build_callbacks(plan: BasePlan, checkpoint: Checkpoint | None = None) -> list[Callback]:
    plugins = [plugin for key, plugin in plan.plugins.items() if key.startswith("callbacks.")]
    built = [Guarded(plugin, plan.config.seed) for plugin in plugins]
    stored = checkpoint.metadata.get("callbacks", {}) if checkpoint else {}
    for callback in built:
        if state := stored.get(callback.state_key):
            with blamed_on(callback.plugin, "could not load its state"):
                callback.inner.load_state_dict(state)
    return list(built)


def states(module: LightningModule) -> Content:
    found = {callback.state_key: callback.inner.state_dict() for callback in watching(module)}
    check_storable(found, "A callback's state")
    return {"callbacks": copy.deepcopy(found)} if found else {}


def share_metrics(module: LightningModule, record: dict[str, Any]) -> None:
    """Put the step's figures where Lightning's callbacks look for them."""
    if watching(module):
        figures = {name: torch.tensor(value) for name, value in record.items() if value is not None}
        module.trainer.callback_metrics.update(figures)


def notify(module: LightningModule, hook: str, *arguments: Any) -> None:
    for callback in watching(module):
        getattr(callback, hook)(module.trainer, module, *arguments)


@contextmanager
def around_validation(module: LightningModule, enabled: bool) -> Iterator[None]:
    if enabled:
        notify(module, "on_validation_start")
        notify(module, "on_validation_epoch_start")
    yield
    if enabled:
        notify(module, "on_validation_epoch_end")
        notify(module, "on_validation_end")


def as_number(module: LightningModule, value: Any, options: dict[str, Any]) -> float:
    """The leader's value is logged, unless `sync_dist` asks for that of all ranks."""
    number = float(whole(value.detach()) if isinstance(value, Tensor) else value)
    if not options.get("sync_dist"):
        return number
    own = torch.tensor(number, dtype=torch.float64, device=module.device)
    return float(module.trainer.strategy.reduce(own, reduce_op=options.get("reduce_fx", "mean")))


def watching(module: LightningModule) -> list[Guarded]:
    return [
        callback for callback in vars(module.trainer)["callbacks"] if isinstance(callback, Guarded)
    ]
