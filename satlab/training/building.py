"""Build a run's transformer on its devices, with the weights that a new run starts from."""

from satlab.model import Transformer
from satlab.runtime.checkpoints import Checkpoint
from satlab.spec.plan import RunPlan
from satlab.training.active_run import ActiveRun
from satlab.training.compiling import prepare_blocks
from satlab.training.kernel_choice import use_kernels
from satlab.training.sharding import sharded_transformer
from satlab.training.weights import load_imported_weights


def build_model(run: ActiveRun[RunPlan], checkpoint: Checkpoint | None) -> Transformer:
    spec, config, settings = run.plan.model, run.plan.config, run.settings
    if settings.layout.strategy == "fsdp":
        model = sharded_transformer(spec, config.seed, settings.layout, run.world.device)
    else:
        model = Transformer(spec, config.seed).to(run.world.device)
    use_kernels(model, settings.kernels, run.world)
    if checkpoint:
        model.train()  # as the first step's measurements left every module
    elif config.pretrained:
        load_imported_weights(model, config)
    prepare_blocks(model, settings.layout.recompute, settings.compile)
    return model
