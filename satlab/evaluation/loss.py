"""Validation loss, weighted by token."""

import math
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from satlab.data.batches import Batch, validation_batches
from satlab.data.corpus import Corpus
from satlab.model import Transformer
from satlab.model.loss import token_losses
from satlab.runtime.world import World
from satlab.spec.model import UNSCORED


@dataclass(frozen=True)
class SourceLoss:
    weight: float  # the source's share of training
    nats: float  # summed over the scored targets, separators included
    tokens: int
    text_bytes: int  # that those targets stand for

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.text_bytes


@dataclass(frozen=True)
class ValidationLoss:
    """The loss with the sources weighted as in training, however long each one's text is."""

    sources: dict[str, SourceLoss]

    @property
    def loss(self) -> float:
        return sum(one.weight * one.loss for one in self.sources.values())

    @property
    def bits_per_byte(self) -> float:
        sources = self.sources.values()
        bytes_per_token = sum(one.weight * one.text_bytes / one.tokens for one in sources)
        return self.loss / math.log(2) / bytes_per_token

    def metrics(self) -> dict[str, float]:
        found = {"val_loss": self.loss, "val_bits_per_byte": self.bits_per_byte}
        for name, one in self.sources.items() if len(self.sources) > 1 else ():
            found |= {f"val_loss/{name}": one.loss, f"val_bits_per_byte/{name}": one.bits_per_byte}
        return found


def batch_hidden_states(model: Transformer, batch: Batch) -> Tensor:
    device = model.embedding.device
    documents = None if batch.documents is None else torch.tensor(batch.documents, device=device)
    return model.hidden_states(torch.tensor(batch.inputs, device=device), documents=documents)


def batch_losses(model: Transformer, batch: Batch) -> Tensor:
    """Each target's loss, and 0 where it is not scored."""
    hidden = batch_hidden_states(model, batch)
    return token_losses(hidden, model.head, torch.tensor(batch.targets, device=hidden.device))


@torch.no_grad()
def validation_loss(
    model: Transformer,
    corpus: Corpus,
    seq_len: int,
    sequences: int,
    mask_at: int | None,
    world: World,
) -> ValidationLoss:
    """The ranks take the batches in turn, and each gets the result."""
    sources, rank_info = {}, world.rank_info
    for source in corpus.sources:
        nats, tokens, text_bytes = 0.0, 0, 0
        batches = validation_batches(source.val, seq_len, sequences, mask_at)
        while turn := list(islice(batches, rank_info.size)):
            # A rank that is left without a batch still makes a pass, for the others' shards.
            batch = turn[rank_info.rank % len(turn)]
            losses = batch_losses(model, batch)
            if rank_info.rank < len(turn):
                nats += losses.double().sum().item()
                scored = batch.targets[batch.targets != UNSCORED]
                tokens += len(scored)
                text_bytes += int(corpus.tokenizer.byte_lengths[scored].sum())
        nats, *counts = world.sum(nats, tokens, text_bytes)
        sources[source.name] = SourceLoss(float(source.weight), nats, *map(int, counts))
    return ValidationLoss(sources)
