"""Move weights to and from a checkpoint, however either side is sharded."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from satlab.errors import SatlabError
from satlab.interop.weights import imported_weights
from satlab.model import Transformer
from satlab.runtime.checkpoints import Checkpoint
from satlab.spec.config import RunConfig
from satlab.training.sharding import local, own_rows


def own_weights(module: nn.Module, is_leader: bool) -> dict[str, Tensor]:
    """What this rank writes: its rows of sharded tensors, and if it leads, the other tensors."""
    return {
        name: local(tensor)
        for name, tensor in module.state_dict().items()
        if is_leader or isinstance(tensor, DTensor)
    }


@torch.no_grad()
def load_weights(module: nn.Module, checkpoint: Checkpoint, part: str = "model") -> None:
    tensors = module.state_dict()
    if unmatched := tensors.keys() ^ checkpoint.metadata[part].keys():
        raise SatlabError(f"{checkpoint.path} and the {part} differ in {min(unmatched)}.")
    for name, tensor in tensors.items():
        local(tensor).copy_(checkpoint.tensor(part, name, rows=own_rows(tensor)))


@torch.no_grad()
def load_imported_weights(model: Transformer, config: RunConfig) -> None:
    tensors = model.state_dict()
    for name, weight in imported_weights(config, model.spec):
        rows = own_rows(tensors[name])
        local(tensors[name]).copy_(weight if rows is None else weight[rows.start : rows.stop])
