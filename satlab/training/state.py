"""Move weights and optimiser state to and from a checkpoint, however either side is sharded.

State is kept by name and not by position, so that a checkpoint outlives a change of grouping.
"""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from satlab.errors import SatlabError
from satlab.interop.weights import imported_weights
from satlab.model import Transformer
from satlab.runtime.checkpoints import Checkpoint, Content
from satlab.spec.config import RunConfig
from satlab.training.sharding import local, own_rows


def own_state(model: nn.Module, optimizer: Optimizer | None, is_leader: bool) -> Content:
    """What this rank writes: its rows of sharded tensors, and if it leads, the other tensors."""

    def own(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: local(tensor)
            for name, tensor in tensors.items()
            if is_leader or isinstance(tensor, DTensor)
        }

    return {
        "model": own(model.state_dict()),
        "optimizer": {
            name: own(optimizer.state.get(parameter, {}))
            for name, parameter in model.named_parameters()
            if optimizer
        },
    }


@torch.no_grad()
def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    tensors = model.state_dict()
    if unmatched := tensors.keys() ^ checkpoint.facts["model"].keys():
        raise SatlabError(f"{checkpoint.path} and the model differ in {min(unmatched)}.")
    for name, tensor in tensors.items():
        local(tensor).copy_(checkpoint.tensor("model", name, rows=own_rows(tensor)))


@torch.no_grad()
def load_imported_weights(model: Transformer, config: RunConfig) -> None:
    tensors = model.state_dict()
    for name, weight in imported_weights(config, model.spec):
        rows = own_rows(tensors[name])
        local(tensors[name]).copy_(weight if rows is None else weight[rows.start : rows.stop])


@torch.no_grad()
def load_optimizer(optimizer: Optimizer, model: nn.Module, checkpoint: Checkpoint) -> None:
    for name, parameter in model.named_parameters():
        state = optimizer.state[parameter] = {}
        for key in checkpoint.facts["optimizer"][name]:
            if key == "step":
                state[key] = checkpoint.tensor("optimizer", name, key).to(parameter.device)
            else:
                state[key] = torch.zeros_like(parameter)
                rows = own_rows(parameter)
                local(state[key]).copy_(checkpoint.tensor("optimizer", name, key, rows=rows))
