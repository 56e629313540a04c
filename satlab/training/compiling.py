"""Compile a model block by block. Blocks of one kind share their code, also across jobs."""

import torch
import torch._functorch.config

from satlab.model import Transformer


def compile_blocks(model: Transformer) -> None:
    """Each block is changed in place, so that its parameters keep their names."""
    # Each kind of block is one recompilation, and past the limit it would run uncompiled.
    limits = torch._dynamo.config
    limits.recompile_limit += len(model.blocks)
    limits.accumulated_recompile_limit += len(model.blocks)
    # Under DDP, Dynamo would cut a block at each bucket. Whole blocks overlap well enough.
    torch._dynamo.config.optimize_ddp = False
    if model.embedding.is_cpu:
        # Just under 1 recomputes norms and activations in the backward pass, but no product.
        torch._functorch.config.activation_memory_budget = 0.99
    for block in model.blocks:
        block.forward = torch.compile(block.forward, dynamic=False)
    if not model.embedding.is_cpu:
        model.norm.forward = torch.compile(model.norm.forward, dynamic=False)  # type: ignore[method-assign]
