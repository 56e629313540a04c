"""Build the optimiser."""

from typing import Any

import torch
from torch.optim import Optimizer

from satlab.model import Transformer
from satlab.spec.config import Optim, Precision
from satlab.training.muon import MuonWithAdamW


def build_optimizer(
    model: Transformer, optim: Optim, precision: Precision, ranks: int = 1
) -> Optimizer:
    """Only matrices decay. The first group holds the blocks' matrices, at `optim.lr`."""
    matrices = [parameter for parameter in model.blocks.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim != 2]
    embeddings = list(model.parameters(recurse=False))
    adam_lr = optim.adam_lr or optim.lr
    groups: list[dict[str, Any]] = [
        {"params": matrices, "peak_lr": optim.lr, "weight_decay": optim.weight_decay},
        {"params": embeddings, "peak_lr": adam_lr, "weight_decay": optim.weight_decay},
        {"params": vectors, "peak_lr": adam_lr, "weight_decay": 0.0},
    ]
    if optim.name == "adamw":
        return torch.optim.AdamW(groups, betas=optim.betas, fused=True)
    groups[0]["muon_momentum"] = optim.momentum
    dtype = torch.bfloat16 if precision == "bf16-mixed" else torch.float32
    return MuonWithAdamW(groups, dtype, ranks, betas=optim.betas, fused=True)


def set_rate(optimizer: Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
