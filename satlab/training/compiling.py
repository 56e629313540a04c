"""Compile a model block by block, and recompute its blocks in the backward pass.

Modules are changed in place, so that parameters keep their names. Blocks of one kind share their
compiled code, also across jobs.
"""

from typing import Any

import torch
import torch._functorch.config

from satlab.model import Transformer
from satlab.model.recomputing import recompute_blocks


def prepare_blocks(model: Transformer, recompute: bool, compiled: bool) -> None:
    spec = model.spec
    # Dynamo cannot trace a checkpoint in which a part reports, or which it compiles in pieces.
    is_outermost = bool(spec.plugins) or spec.has_experts or spec.stream != "plain"
    if recompute and not is_outermost:
        recompute_blocks(model)
    if compiled:
        compile_blocks(model)
    if recompute and is_outermost:
        recompute_blocks(model)


def compile_blocks(model: Transformer) -> None:
    # Each kind of block is one recompilation, and so is each sublayer for a stream. Past the
    # limit they would run uncompiled.
    limits = torch._dynamo.config
    limits.recompile_limit += model.spec.sublayers
    limits.accumulated_recompile_limit += model.spec.sublayers
    # Under DDP, Dynamo would cut a block at each bucket. Whole blocks overlap well enough.
    torch._dynamo.config.optimize_ddp = False
    if model.embedding.is_cpu:
        # Just under 1 recomputes norms and activations in the backward pass, but no product.
        torch._functorch.config.activation_memory_budget = 0.99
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
