"""Add up what parts report over one step, whatever its micro-batches and ranks."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from satlab.errors import SatlabError
from satlab.model.language_model import LanguageModel
from satlab.model.reports import Kind, Reports
from satlab.spec.model import UNSCORED


class Key(NamedTuple):
    kind: Kind
    place: str
    name: str
    layer: int

    @property
    def metric(self) -> str:
        return f"parts/{self.place}/{self.name}/layer{self.layer:02d}"


class StepReports:
    """Adds up the parts' reports over a step's scored tokens, so padding rows do not count."""

    def __init__(self, scored_tokens: int) -> None:
        self._scored_tokens = scored_tokens  # over the whole global batch
        self._sums: dict[Key, Tensor] = {}
        self._values_in_pass: dict[Key, int] = {}

    def add(self, loss: Tensor, reports: Reports, targets: Tensor) -> Tensor:
        """Returns `loss` with this micro-batch's share of the parts' own losses."""
        self._values_in_pass = defaultdict(int)
        for layer, (kind, place, name, by_token) in reports.by_layer:
            key = Key(kind, place, name, layer)
            shape = by_token.shape[:2] if kind == "tally" else by_token.shape
            if shape != targets.shape:
                raise SatlabError(
                    f"The {kind} {name} of {place} has the shape {list(by_token.shape)}. Give one "
                    f"for each token, here {list(targets.shape)}. satlab adds them up over the "
                    "step, so that batch.micro changes nothing."
                )
            is_scored = (targets != UNSCORED).view(*shape, *[1] * (by_token.ndim - 2))
            wide = torch.promote_types(by_token.dtype, torch.float32)
            total = torch.where(is_scored, by_token, 0).sum((0, 1), dtype=wide)
            if kind == "loss":
                loss = loss + total / self._scored_tokens
            self._sums[key] = total.detach().double() + self._sums.get(key, 0)
            self._values_in_pass[key] += 1
        return loss

    @torch.no_grad()
    def finish(self, model: LanguageModel, ranks: int) -> dict[str, Tensor | float]:
        """Give each part its tallies, and return the metrics. Every rank must call it."""
        if not self._sums:
            return {}
        keys = sorted(self._sums)
        flat = torch.cat([self._sums[key].flatten() for key in keys])
        if ranks > 1:
            dist.all_reduce(flat)
        pieces = flat.split([self._sums[key].numel() for key in keys])
        metrics: dict[str, Any] = {}
        tallies: dict[Key, dict[str, Tensor]] = defaultdict(dict)
        for key, piece in zip(keys, pieces, strict=True):
            total = piece.view(self._sums[key].shape)
            if key.kind == "tally":
                layer = 0 if key.place.startswith("stream") else key.layer
                own = tallies[key._replace(name="", layer=layer)]
                own[key.name] = total + own.get(key.name, 0)
            elif key.kind == "loss":
                metrics[key.metric] = total / self._scored_tokens
                metrics["parts_loss"] = metrics.get("parts_loss", 0) + metrics[key.metric]
            else:  # A stream may log one name at both of a block's sublayers.
                repeats = self._values_in_pass.get(key, 1)
                metrics[key.metric] = total / (self._scored_tokens * repeats)
        for key, totals in tallies.items():
            owner: Any = model if key.place.startswith("stream") else model.blocks[key.layer]
            logged = owner.get_submodule(key.place).use_tallies(totals) or {}
            metrics |= {key._replace(name=name).metric: value for name, value in logged.items()}
        return metrics
