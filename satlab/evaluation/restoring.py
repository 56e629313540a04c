"""Build the model that a checkpoint holds."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from satlab.evaluation.audit.cache import find_cache_fault, without_cache
from satlab.log import ON_STDERR, log
from satlab.model import ModelSpec, Transformer
from satlab.model.state import load_state
from satlab.runs.record import RunRecord
from satlab.runtime.checkpoints import Checkpoint


def restore_model(spec: ModelSpec, record: RunRecord, checkpoint: Checkpoint) -> Transformer:
    """On the CPU, in eval mode."""
    # A plug-in may hold tensors that no checkpoint does, so it is built for real.
    with torch.device("cpu" if spec.plugins else "meta"):
        model = Transformer(spec, record.seed)
    leaders_state = checkpoint.metadata.get("state", {}).get("model", [{}])[0]
    model.loose_tensors = load_state(model, leaders_state)
    model.load_state_dict(stored_state_dict(checkpoint), assign=not spec.plugins)
    if spec.plugins:  # The tests hold satlab's own parts to their caches.
        recorded = record.audit.cache_fault if record.audit else None
        model.cache_check = partial(_check_cache, recorded, record.definition["seq_len"])
    return model.eval()


def _check_cache(recorded: str | None, seq_len: int, model: Transformer) -> str | None:
    """A record without a fault proves nothing, since the run may never have been checked."""
    if fault := recorded or find_cache_fault(model, seq_len):
        log.warning(f"Note: {without_cache(fault)}", extra=ON_STDERR)
    return fault


def stored_state_dict(checkpoint: Checkpoint) -> dict[str, Any]:
    """It has the weights, and whatever a part's `get_extra_state` gave."""
    return {
        name: checkpoint.tensor("model", name) if isinstance(stored, Tensor) else stored
        for name, stored in checkpoint.metadata["model"].items()
    }
