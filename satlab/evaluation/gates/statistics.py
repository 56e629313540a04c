"""What a model's gates do on one batch, as training logs it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from satlab.data.batches import Batch
from satlab.evaluation.hooks import on_outputs
from satlab.evaluation.loss import batch_hidden_states
from satlab.model import Transformer
from satlab.model.layers import Gate
from satlab.model.values import FirstValueShares, SharedGate, TokenGate

SHUT_BELOW = 1e-3
NEARLY_ALL = 0.99
UNBOUNDED_LIMIT = 10.0  # where a ReLU or identity gate counts as saturated


class GateSite(NamedTuple):
    layer: int
    kind: str


def layer_gates(model: Transformer) -> dict[GateSite, Gate]:
    gates = {}
    for name, module in model.blocks.named_modules():
        if isinstance(module, Gate):
            index, *path, _ = name.split(".")  # 3.mixer.values.gate
            gates[GateSite(int(index), "_".join(path[1:] or path))] = module
    return gates


def selective_gates(model: Transformer) -> dict[GateSite, Gate]:
    gates = layer_gates(model).items()
    return {site: gate for site, gate in gates if isinstance(gate, TokenGate | SharedGate)}


@torch.no_grad()
def gate_statistics(model: Transformer, batch: Batch) -> dict[str, float]:
    """Each gate's mean by layer. For selective ones, also the share of values that are shut, and
    the shares of heads that are dead or saturated."""
    statistics: dict[str, float] = {}
    gates: dict[GateSite | None, Gate] = dict(layer_gates(model).items())
    if isinstance(model.shared_access, FirstValueShares):
        gates[None] = model.shared_access

    def record(site: GateSite | None, output: Tensor) -> None:
        if site is None:
            for layer, share in zip(model.value_sources, output.tolist(), strict=True):
                statistics[f"gates/first_value_share/layer{layer:02d}"] = share
            return
        found = {"": output}
        if isinstance(gate := gates[site], TokenGate | SharedGate):
            sizes = output.float().abs().reshape(-1, output.shape[-1])
            is_full = sizes > NEARLY_ALL * _limit(gate.activation, output.shape[-1])
            found["_shut"] = sizes < SHUT_BELOW
            found["_dead"] = found["_shut"].all(0)
            found["_saturated"] = is_full.float().mean(0) >= NEARLY_ALL
        for suffix, values in found.items():
            key = f"gates/{site.kind}{suffix}/layer{site.layer:02d}"
            statistics[key] = values.float().mean().item()

    if gates:
        with on_outputs(gates, record):
            batch_hidden_states(model, batch)
    return statistics


def ailing_layers(statistics: Mapping[str, float]) -> dict[int, str]:
    """Each layer in which more than half of the heads are dead or saturated, and which they are."""
    layers = {}
    for key, dead in statistics.items():
        if found := re.fullmatch(r"gates/\w+_dead/layer(\d+)", key):
            shares = {"dead": dead, "saturated": statistics[key.replace("_dead/", "_saturated/")]}
            if sum(shares.values()) > 0.5:
                layers[int(found[1])] = " or ".join(state for state in shares if shares[state])
    return layers


def _limit(activation: str, heads: int) -> float:
    if activation.startswith("softmax"):
        return heads
    return 1.0 if activation in ("sigmoid", "tanh") else UNBOUNDED_LIMIT
