"""Build a run's model on its devices, and compile it block by block.

Modules are changed in place, so that parameters keep their names. Blocks of one kind share their
compiled code, also across jobs.
"""

from typing import Any

import torch
import torch._functorch.config

from satlab.kernels.slots import use_kernels
from satlab.model import LanguageModel, Transformer
from satlab.model.recomputing import recompute_blocks
from satlab.model.whole import WholeModel, new_model
from satlab.runtime.checkpoints import Checkpoint
from satlab.spec.plan import RunPlan
from satlab.training.active_run import ActiveRun
from satlab.training.sharding import sharded_transformer, sharded_whole_model
from satlab.training.weights import load_imported_weights


def build_model(run: ActiveRun[RunPlan], checkpoint: Checkpoint | None) -> LanguageModel:
    """The model, with the weights that a new run starts from. The caller loads a run's."""
    spec, config, settings = run.plan.model, run.plan.config, run.settings
    if settings.layout.strategy == "fsdp":
        shard = sharded_whole_model if spec.whole else sharded_transformer
        model: LanguageModel = shard(spec, config.seed, settings.layout, run.world.device)
    else:
        model = new_model(spec, config.seed).to(run.world.device)
    use_kernels(model, settings.kernels, run.world.device)
    if checkpoint:
        model.train()  # as the first step's measurements left every module
    elif config.pretrained and not config.source_run:
        load_imported_weights(model, config)
    prepare_blocks(model, settings.layout.recompute, settings.compile)
    return model


def prepare_blocks(model: LanguageModel, recompute: bool, compiled: bool) -> None:
    """Compile the blocks, and have the backward pass recompute them, where each is asked for."""
    spec = model.spec
    # Dynamo cannot trace a checkpoint in which a part reports, or which it compiles in pieces.
    is_outermost = bool(spec.plugins) or spec.has_experts or spec.stream != "plain"
    if recompute and not is_outermost:
        recompute_blocks(model)
    if compiled:
        compile_blocks(model)
    if recompute and is_outermost:
        recompute_blocks(model)


def compile_blocks(model: LanguageModel) -> None:
    # Each kind of block is one recompilation, and so is each sublayer for a stream. Past the
    # limit they would run uncompiled.
    limits = torch._dynamo.config
    kinds = model.spec.unrolled.sublayers or len(model.blocks)
    limits.recompile_limit += kinds
    limits.accumulated_recompile_limit += kinds
    # Under DDP, Dynamo would cut a block at each bucket. Whole blocks overlap well enough.
    torch._dynamo.config.optimize_ddp = False
    if model.device.type == "cpu":
        # This recomputes norms and activations in the backward pass. A memory budget would also
        # recompute attention, since torch does not know that its CPU kernel is costly.
        torch._functorch.config.ban_recompute_materialized_backward = False
        torch._functorch.config.ban_recompute_used_far_apart = False
    if isinstance(model, WholeModel):
        for block in model.blocks:
            _compile(block, "forward")
        if not model.blocks:
            _compile(model.calls, "hidden_states" if model.has_head else "outputs")
        return
    assert isinstance(model, Transformer)
    if model.spec.stream == "plain":
        for block in model.blocks:
            _compile(block, "forward")
    else:  # A stream's state may grow with depth, which would make each block a kind of its own.
        for module, method in model.stream.compiled_methods():
            _compile(module, method)
        for block in model.blocks:
            _compile(block, "run_mixer", "run_ffn")
    if not model.embedding.is_cpu:
        _compile(model.norm, "forward")


def _compile(module: Any, *methods: str) -> None:
    for name in methods:
        setattr(module, name, torch.compile(getattr(module, name), dynamic=False))
