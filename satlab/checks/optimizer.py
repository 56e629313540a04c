"""Try a custom optimiser on a toy model, before a run relies on it.

One hash means one result. So the optimiser must take the same steps after a checkpoint as without
one, and the same on sharded parameters as on whole ones.
"""

import io
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from satlab.checks import toy_training
from satlab.errors import SatlabError
from satlab.evaluation.gaps import euclidean, gap
from satlab.model import LayerSpec, ModelSpec, Transformer
from satlab.model.draws import global_seed, seed_generators
from satlab.runtime.checkpoints import Content
from satlab.runtime.world import World
from satlab.spec.config import Optim
from satlab.spec.layout import Layout
from satlab.spec.model import PluginSpec
from satlab.spec.plugins import blamed_on, explain_failure
from satlab.training.optimizer_state import load_optimizer, optimizer_state
from satlab.training.optimizers import at_evaluation_weights, build_optimizer
from satlab.training.sharding import sharded_transformer, whole

TOY = ModelSpec(vocab_size=40, d_model=16, heads=2, kv_heads=1, layers=(LayerSpec(d_ff=24),))
STEPS_IN_STAGE = 4  # three stages outlast the first steps, in which RAdam is plain momentum
TOLERANCE = 1e-3  # of the distance that the weights have moved

Builder = Callable[[], Transformer]


def check_optimizer(optim: Optim, plugin: PluginSpec, layout: Layout, world: World) -> None:
    """Refuse an optimiser that fails. Every rank calls this, and all come to the same result."""
    name = plugin.class_name

    def plain() -> Transformer:
        return Transformer(TOY).to(world.device)

    def train(stages: list[Builder | None]) -> Tensor:
        with global_seed(0, world.device):
            return _train(stages, optim, plugin, layout.shards, world)

    with blamed_on(plugin, "failed on a toy model"):
        unbroken = train([plain, None, None])
        resumed = train([plain, plain, plain])
    if optim.weight_decay and not uses_weight_decay(optim, plugin, world):
        raise SatlabError(f"optim.weight_decay has no effect on {name}. Set it to 0.")
    if not unbroken.isfinite().all():
        raise SatlabError(f"{name} gives weights that are not finite, on a toy model.")
    if not torch.equal(resumed, unbroken):
        raise SatlabError(
            f"{name} takes other steps after a checkpoint, so its runs could not be resumed. Keep "
            "all that it remembers in `self.state` or in its groups, and draw random numbers "
            "from the global generators of torch, Python or NumPy. Any `train()` must leave its "
            "state as `eval()` found it."
        )
    if layout.strategy != "fsdp":
        return
    sharded = partial(sharded_transformer, TOY, 0, layout, world.device)
    remedy = "Use trainer=ddp, where each rank has whole parameters."
    try:
        results = [train([sharded, None, sharded]), train([plain, sharded, plain])]
    except Exception as error:
        raise SatlabError(
            f"{name} does not work on FSDP's sharded parameters: {explain_failure(error)} {remedy}"
        ) from error
    moved = gap(unbroken, _flat(plain()), euclidean)
    if any(gap(result, unbroken, euclidean) > TOLERANCE * moved for result in results):
        raise SatlabError(f"Under FSDP, sharding would change {name}'s result. {remedy}")


def uses_weight_decay(optim: Optim, plugin: PluginSpec, world: World | None = None) -> bool:
    """Without a world it trains on the CPU, so that planning a sweep takes no GPU's memory."""
    if not world:
        world = World()
        world.device = torch.device("cpu")
    stages, results = [lambda: Transformer(TOY).to(world.device), None, None], []
    for decay in (0.0, optim.weight_decay or 0.1):
        with blamed_on(plugin, "failed on a toy model"), global_seed(0, world.device):
            decayed = optim.model_copy(update={"weight_decay": decay})
            results.append(_train(stages, decayed, plugin, 1, world))
    return not torch.equal(*results)


def _train(
    stages: list[Builder | None], optim: Optim, plugin: PluginSpec, shards: int, world: World
) -> Tensor:
    """Train in stages, and return the weights that would be evaluated.

    A stage with a builder resumes in a new model, from a checkpoint of the stage before.
    """
    model = optimizer = None
    for stage, build in enumerate(stages):
        if build:
            earlier, earlier_optimizer, model = model, optimizer, build()
            seed_generators(0)
            optimizer = build_optimizer(model, optim, "32-true", plugin=plugin)
            if earlier and earlier_optimizer:
                with at_evaluation_weights(earlier_optimizer):  # as a validation or a save does
                    pass
                files = _saved(earlier, earlier_optimizer, shards, world)
                for old, new in zip(earlier.parameters(), model.parameters(), strict=True):
                    new.detach().copy_(_like(whole(old.detach()), new))
                load_optimizer(optimizer, dict(model.named_parameters()), files)
        assert model and optimizer
        steps = range(stage * STEPS_IN_STAGE, (stage + 1) * STEPS_IN_STAGE)
        toy_training.train(model, optimizer, steps, _draw_gradients)
    assert model
    with at_evaluation_weights(optimizer):
        return _flat(model)


def _draw_gradients(model: Transformer, step: int) -> None:
    """Give every parameter a random gradient, which is the same however it is sharded."""
    seed_generators(step)
    for parameter in model.parameters():
        # Rows differ in scale, so that a statistic of some rows is not that of all.
        scales = torch.logspace(-3, -1, len(parameter))
        grad = (torch.randn(parameter.shape).movedim(0, -1) * scales).movedim(-1, 0)
        parameter.grad = _like(grad.contiguous(), parameter)


def _saved(model: Transformer, optimizer: Optimizer, shards: int, world: World) -> list[Content]:
    """The optimiser's state as a checkpoint's shards hold it."""
    is_sharded, file = isinstance(model.embedding, DTensor), io.BytesIO()
    weights = dict(model.named_parameters())
    torch.save(optimizer_state(optimizer, weights, world.is_leader or not is_sharded), file)
    files = world.gather_objects(file.getvalue())[:shards] if is_sharded else [file.getvalue()]
    return [
        torch.load(io.BytesIO(content), map_location="cpu", weights_only=True) for content in files
    ]


def _like(values: Tensor, parameter: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor):
        return values.to(parameter.device)
    return distribute_tensor(
        values, parameter.device_mesh, parameter.placements, src_data_rank=None
    )


def _flat(model: Transformer) -> Tensor:
    return torch.cat([whole(parameter.detach()).flatten() for parameter in model.parameters()])
