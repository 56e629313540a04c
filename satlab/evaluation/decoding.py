"""Run a model on prompts of unequal length together, and continue them from its cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from satlab.evaluation.loaded_model import LoadedModel
from satlab.model import Cache


class Decoder:
    """Prompts end together. The padding before a shorter one is a document of its own, which no
    mixer reads."""

    def __init__(self, loaded: LoadedModel, prompts: Sequence[Sequence[int]]) -> None:
        self._loaded, self._cache = loaded, Cache()
        self._documents: Tensor | None = None
        if longest := max(map(len, prompts)):
            padding = [longest - len(prompt) for prompt in prompts]
            rows = [[0] * pad + list(prompt) for pad, prompt in zip(padding, prompts, strict=True)]
            self.feed(torch.tensor(rows), padding)

    def feed(self, tokens: Tensor, padding: Sequence[int] = ()) -> Tensor:
        """The hidden states of `tokens`, [batch, time], which follow what was fed so far."""
        loaded = self._loaded
        if any(padding):
            is_text = torch.arange(tokens.shape[1]) >= torch.tensor(padding)[:, None]
            self._documents = is_text.long().to(loaded.device)
        elif self._documents is not None:
            self._documents = F.pad(self._documents, (0, tokens.shape[1]), value=1)
        with loaded.running():
            return loaded.model.hidden_states(
                tokens.to(loaded.device), documents=self._documents, cache=self._cache
            )

    def select(self, rows: Sequence[int]) -> None:
        picked = torch.tensor(rows, device=self._loaded.device)
        self._cache.select(picked)
        if self._documents is not None:
            self._documents = self._documents[picked]


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    generator: torch.Generator | None = None

    def probabilities(self, logits: Tensor) -> Tensor:
        """The `top_k` likeliest tokens, and of those the fewest that hold `top_p` of the mass."""
        scaled = (logits - logits.amax(-1, keepdim=True)).double() / self.temperature
        ranked, order = scaled.sort(descending=True)
        chances = ranked[:, : self.top_k].softmax(-1)
        chances = chances * (chances.cumsum(-1) - chances < self.top_p)
        kept = torch.zeros_like(scaled).scatter(-1, order[:, : self.top_k], chances)
        return kept / kept.sum(-1, keepdim=True)

    def pick(self, logits: Tensor) -> Tensor:
        if not self.temperature:
            return logits.argmax(-1).cpu()
        chances = self.probabilities(logits).cpu()  # so that a seed means the same on any device
        return torch.multinomial(chances, 1, generator=self.generator)[:, 0]


def continue_prompts(
    loaded: LoadedModel, prompts: Sequence[Sequence[int]], sampler: Sampler
) -> Iterator[list[int]]:
    """Each prompt's next token, for as long as the caller asks."""
    decoder = Decoder(loaded, [prompt[:-1] for prompt in prompts])
    tokens = torch.tensor([prompt[-1] for prompt in prompts])
    while True:
        tokens = sampler.pick(loaded.logits(decoder.feed(tokens[:, None])[:, 0]))
        yield tokens.tolist()


def continue_text(loaded: LoadedModel, prompt: Sequence[int], sampler: Sampler) -> Iterator[int]:
    """Continue a prompt up to an end token.

    A full context is cut to its later half, since the model has never seen a longer one.
    """
    context = list(prompt[-loaded.seq_len :])
    while True:
        for (token,) in continue_prompts(loaded, [context.copy()], sampler):
            if token in loaded.end_tokens:
                return
            yield token
            context.append(token)
            if len(context) > loaded.seq_len:
                context = context[len(context) // 2 :]
                break


def in_passes(loaded: LoadedModel, lengths: Sequence[Sequence[int]]) -> Iterator[slice]:
    """Cut requests into passes. Each request has parts, and each part is padded to its longest."""
    start, longest = 0, [0] * len(lengths[0]) if lengths else []
    for at, own in enumerate(lengths):
        longest = list(map(max, longest, own))
        if at > start and sum(longest) * (at + 1 - start) > loaded.sequences * loaded.seq_len:
            yield slice(start, at)
            start, longest = at, list(own)
    if lengths:
        yield slice(start, len(lengths))
