"""Activation checkpointing."""

from functools import partial

from torch.utils.checkpoint import checkpoint

from satlab.model.transformer import Transformer


def recompute_blocks(model: Transformer) -> None:
    """Have each block keep only its inputs, and run again in the backward pass."""
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
