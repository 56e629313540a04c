"""Train with a custom objective: build it, check it, and add its loss to each micro-batch's."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from satlab.errors import SatlabError
from satlab.evaluation.audit.one_result import FixedDraws
from satlab.model import UNSCORED, ModelOutputs, ModelSpec, Transformer
from satlab.model import Objective as Objective
from satlab.model.context import make_context
from satlab.model.draws import global_seed, host_state
from satlab.model.growth import growth_of, scale_initial_values
from satlab.model.init import initialise
from satlab.model.kernels import NO_KERNELS
from satlab.model.part import build_plugin
from satlab.runtime.world import World
from satlab.spec.model import PluginSpec
from satlab.spec.plan import RunPlan
from satlab.spec.plugins import blamed_on, load_target
from satlab.training.active_run import ActiveRun
from satlab.training.micro_batches import MicroBatch, StepBatch

CHECKED_ROWS, CHECKED_TOKENS = 3, 256


def build_objective(run: ActiveRun[RunPlan], model: Transformer) -> Objective | None:
    """The run's custom objective, if it has one, spread over the devices as the model is."""
    if not (plugin := run.plan.plugins.get("objective")):
        return None
    objective = _new_objective(plugin, model.spec, run.plan.config.seed).to(run.world.device)
    if isinstance(model.embedding, DTensor) and list(objective.parameters()):
        with blamed_on(plugin, "could not be sharded"):
            fully_shard(objective, mesh=model.embedding.device_mesh)
    return objective


def _new_objective(plugin: PluginSpec, spec: ModelSpec, seed: int) -> Objective:
    with global_seed(seed):
        make = partial(load_target(plugin), spec, **plugin.options)
        objective: Objective = build_plugin(plugin, make, "objective")
    initialise(objective, seed, prefix="objective.")
    if spec.base:
        base = _new_objective(plugin, spec.at_base_width(), 0)
        objective.growth = growth_of(objective, base)
        scale_initial_values(objective, base, objective.growth)
    return objective


@dataclass
class StepObjective:
    """An objective within one step, whose targets are all known before its first pass."""

    objective: Objective
    plugin: PluginSpec
    targets: list[Tensor]  # for each of this rank's micro-batches
    scored_targets: int  # over the whole global batch
    weight: float
    reported: Tensor  # this rank's share of the mean loss so far, without the weight

    def add_to(
        self, loss: Tensor, model: Transformer, hidden: Tensor, micro: MicroBatch, number: int
    ) -> Tensor:
        spec = model.spec
        kernels = model.kernels.get(spec.layers[0].mixer, NO_KERNELS)
        context = make_context(spec, hidden, 0, micro.documents)._replace(kernels=kernels)
        outputs = ModelOutputs(
            micro.inputs, micro.targets, hidden, model.embedding, model.head, context
        )
        with blamed_on(self.plugin, "failed"):
            mean = self.objective(outputs, self.targets[number]) / self.scored_targets
        self.reported += mean.detach()
        if self.objective.replaces_next_token:
            return self.weight * mean
        return loss + self.weight * mean


def for_step(
    objective: Objective | None, batch: StepBatch, step: int, plan: RunPlan, world: World
) -> StepObjective | None:
    if objective is None:
        return None
    plugin = plan.plugins["objective"]
    with blamed_on(plugin, "failed"):
        targets = [
            _targets(objective, micro.inputs, micro.targets) for micro in batch.micro_batches
        ]
        weight = float(objective.loss_weight(step, plan.steps))
    (scored,) = world.sum(sum(int((ids != UNSCORED).sum()) for ids in targets))
    reported = torch.zeros((), device=world.device)
    return StepObjective(objective, plugin, targets, max(1, int(scored)), weight, reported)


def _targets(objective: Objective, tokens: Tensor, next_tokens: Tensor) -> Tensor:
    """A row with no scored token only fills its micro-batch up, and has no targets either."""
    is_filler = (next_tokens == UNSCORED).all(dim=1, keepdim=True)
    return objective.targets(tokens, next_tokens).masked_fill(is_filler, UNSCORED)


def check_shared_steps(plan: RunPlan, parent_steps: int, shared: int) -> None:
    """An extension takes over its parent's first steps, so their weights must not change."""
    plugin = plan.plugins["objective"]
    objective = _new_objective(plugin, plan.model, 0)

    def weight(step: int, steps: int) -> float:
        with global_seed(step):
            return objective.loss_weight(step, steps)

    with blamed_on(plugin, "failed"):
        steps = range(1, shared + 1)
        differing = [at for at in steps if weight(at, parent_steps) != weight(at, plan.steps)]
    if differing:
        raise SatlabError(
            f"{plugin.class_name}'s loss weight at step {differing[0]} depends on the budget, so "
            "an extension would not equal the longer run. Train that run from the start."
        )


@torch.no_grad()
def check_objective(plan: RunPlan) -> None:
    """The loss must be a sum over scored targets, or the micro-batch would change the result."""
    plugin, spec = plan.plugins["objective"], plan.model
    objective = _new_objective(plugin, spec, 0)
    built = sum(parameter.numel() for parameter in objective.parameters())
    if built != plan.counts.objective.params:
        raise SatlabError(
            f"{plugin.class_name} has {built:,} parameters, and its `count` gives "
            f"{plan.counts.objective.params:,}. Correct it, or remove it to have them measured."
        )
    length = min(plan.config.seq_len, CHECKED_TOKENS)
    with global_seed(0):
        ids = torch.randint(spec.vocab_size, (CHECKED_ROWS, length + 1))
        hidden = torch.randn(CHECKED_ROWS, length, spec.d_model)
        head = torch.randn(spec.vocab_size, spec.d_model) * spec.init_std
    tokens, next_tokens = ids[:, :-1], ids[:, 1:].clone()
    next_tokens[-1] = UNSCORED

    def loss(rows: slice) -> float:
        context = make_context(spec, hidden[rows], 0, None)
        outputs = ModelOutputs(tokens[rows], next_tokens[rows], hidden[rows], head, head, context)
        with global_seed(0), FixedDraws():
            total = objective(outputs, _targets(objective, tokens[rows], next_tokens[rows])).item()
            states.append(host_state())
        return float(total)

    states: list[object] = []
    with blamed_on(plugin, "failed on a small batch"):
        together, first, second, filler = map(
            loss, (slice(None), slice(1), slice(1, 2), slice(2, 3))
        )
    # Python's and NumPy's draws cannot be fixed, so sums differ if each row takes its own.
    draws_for_each_row = states[0] != states[1]
    adds_up = abs(together - first - second) <= 1e-4 * (abs(first) + abs(second))
    if filler != 0 or not (adds_up or draws_for_each_row):
        raise SatlabError(
            f"{plugin.class_name} must give the sum of its losses over the targets that are not "
            f"UNSCORED. It gives {together:.6g} for three rows together, and {first:.6g}, "
            f"{second:.6g} and {filler:.6g} for each alone, where the third has no target. "
            "Its result would depend on batch.micro."
        )
