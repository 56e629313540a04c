"""Build the optimiser, set its learning rate, and clip its gradients."""

from collections.abc import Iterable
from typing import Any, assert_never

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from satlab.errors import SatlabError
from satlab.model import Transformer
from satlab.model.roles import roles_of
from satlab.spec.config import Optim, Precision
from satlab.spec.model import PluginSpec
from satlab.spec.plugins import blamed_on, load_target
from satlab.spec.roles import DECAYING_VECTOR, MATRIX, VECTOR, Role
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
    roles: list[Role] = [group.pop("role") for group in groups]
    if optim.name == "custom":
        assert plugin
        for group, role in zip(groups, roles, strict=True):
            if role.rate != 1:
                group["lr"] = role.rate * optim.lr
        return _custom_optimizer(groups, optim, plugin)
    assert optim.betas
    for group, role in zip(groups, roles, strict=True):
        group["peak_lr"] = role.rate * (optim.lr if role.matrix else optim.adam_lr or optim.lr)
        if role.matrix and optim.name == "muon":
            group["muon_momentum"] = optim.momentum
    if optim.name == "adamw":
        return torch.optim.AdamW(groups, betas=optim.betas, fused=True)
    if optim.name == "muon":
        dtype = torch.bfloat16 if precision == "bf16-mixed" else torch.float32
        return MuonWithAdamW(groups, dtype, ranks, betas=optim.betas, fused=True)
    assert_never(optim.name)


def _parameter_groups(model: Transformer, objective: nn.Module | None, decay: float) -> Groups:
    """One group for each role. The first three always exist, and the first one's rate is logged."""

    def group(name: str, role: Role) -> dict[str, Any]:
        own_decay = decay if role.decay else 0.0
        return {"name": name, "params": [], "weight_decay": own_decay, "role": role}

    groups = {
        str(MATRIX): group(str(MATRIX), MATRIX),
        "embeddings": group("embeddings", DECAYING_VECTOR),
        str(VECTOR): group(str(VECTOR), VECTOR),
    }
    embeddings = set(model.parameters(recurse=False))
    for owner in (model, objective) if objective else (model,):
        for parameter, role in zip(owner.parameters(), roles_of(owner).values(), strict=True):
            name = "embeddings" if parameter in embeddings else str(role)
            groups.setdefault(name, group(name, role))["params"].append(parameter)
    return list(groups.values())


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
