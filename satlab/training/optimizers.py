"""Build the optimiser, set its learning rate, and clip its gradients."""

from collections.abc import Iterable
from typing import Any, assert_never

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from satlab.errors import SatlabError
from satlab.model import Transformer
from satlab.spec.config import Optim, Precision
from satlab.spec.model import PluginSpec
from satlab.spec.plugins import blamed_on, load_target
from satlab.training.muon import MuonWithAdamW
from satlab.training.sharding import whole

Groups = list[dict[str, Any]]


def build_optimizer(
    model: Transformer,
    optim: Optim,
    precision: Precision,
    ranks: int = 1,
    plugin: PluginSpec | None = None,
    objective: nn.Module | None = None,
) -> Optimizer:
    groups = _parameter_groups(model, objective, optim.weight_decay)
    if optim.name == "custom":
        assert plugin
        return _custom_optimizer(groups, optim, plugin)
    assert optim.betas
    for group in groups:
        group["peak_lr"] = optim.lr if group["name"] == "matrices" else optim.adam_lr or optim.lr
    if optim.name == "adamw":
        return torch.optim.AdamW(groups, betas=optim.betas, fused=True)
    if optim.name == "muon":
        groups[0]["muon_momentum"] = optim.momentum
        dtype = torch.bfloat16 if precision == "bf16-mixed" else torch.float32
        return MuonWithAdamW(groups, dtype, ranks, betas=optim.betas, fused=True)
    assert_never(optim.name)


def _parameter_groups(model: Transformer, objective: nn.Module | None, decay: float) -> Groups:
    """Only parameters of two dimensions decay. The first group's rate is the one that is logged."""
    added = list(objective.parameters()) if objective else []
    matrices = [one for one in (*model.blocks.parameters(), *added) if one.ndim == 2]
    vectors = [one for one in (*model.parameters(), *added) if one.ndim != 2]
    return [
        {"name": "matrices", "params": matrices, "weight_decay": decay},
        {
            "name": "embeddings",
            "params": list(model.parameters(recurse=False)),
            "weight_decay": decay,
        },
        {"name": "vectors", "params": vectors, "weight_decay": 0.0},
    ]


def _custom_optimizer(groups: Groups, optim: Optim, plugin: PluginSpec) -> Optimizer:
    given = {id(parameter) for group in groups for parameter in group["params"]}
    with blamed_on(plugin, "could not be built"):
        optimizer = load_target(plugin)(groups, lr=optim.lr, **plugin.options)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{plugin.class_name} must give a torch.optim.Optimizer")
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    if given - {id(one) for group in optimizer.param_groups for one in group["params"]}:
        raise SatlabError(f"{plugin.class_name} leaves some parameters out. Give it every group.")
    return optimizer


def is_built_in(optimizer: Optimizer) -> bool:
    """Whether all that it remembers is in its parameters' states."""
    return type(optimizer) in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, MuonWithAdamW)


def set_rate(optimizer: Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor


def clip_gradients(parameters: Iterable[Tensor], limit: float | None) -> Tensor:
    """Returns the norm of all gradients before clipping."""
    trained = [parameter for parameter in parameters if parameter.grad is not None]
    norm = torch.nn.utils.get_total_norm([one.grad for one in trained if one.grad is not None])
    if limit:
        torch.nn.utils.clip_grads_with_norm_(trained, limit, norm)
    return whole(norm)
