"""Greedy and beam decoding."""

import torch
from torch import Tensor

from satlab.distill.models.translator import Translator
from satlab.distill.pairs.words import END, PAD, START
from satlab.evaluation.loaded_model import check_finite
from satlab.model.context import Cache


@torch.no_grad()
def translate(
    model: Translator, source: Tensor, max_length: int, beam: int = 1, cached: bool = True
) -> list[list[int]]:
    """For each row, the ended hypothesis with the highest log-probability per token, END included.

    A hypothesis that has ended keeps its place in the beam, so a beam of 1 is greedy.
    """
    cache = Cache() if cached and not model.sees_future else None
    sentences = torch.arange(len(source), device=source.device)  # that are still being decoded
    memory, real = model.encode(source), source != PAD
    tokens = torch.full_like(source[:, :1], START)  # [sentences x hypotheses, time]
    scores = memory.new_zeros(len(source), 1)
    results: list[list[int]] = [[] for _ in source]
    for length in range(1, max_length + 1):
        states = model.decode(tokens[:, -1:] if cache else tokens, memory, real, cache)
        logits = model.logits(states[:, -1])
        check_finite(logits)
        steps = _allowed(logits.log_softmax(-1), tokens[:, -1], must_end=length == max_length)
        candidates = (scores.view(-1, 1) + steps).view(len(scores), -1)
        best, picks = candidates.topk(min(beam, candidates.shape[1]))
        first_rows = torch.arange(len(scores), device=source.device)[:, None] * scores.shape[1]
        parents, newest = first_rows + picks // steps.shape[1], picks % steps.shape[1]
        newest = newest.masked_fill(best == -torch.inf, PAD)  # where the beam is wider than need be
        grown = torch.cat((tokens[parents], newest[..., None]), dim=-1)
        is_done = ((newest == END) | (newest == PAD)).all(dim=1)
        winners = (best / (grown[..., 1:] != PAD).sum(-1).clamp(min=1)).argmax(dim=1)
        for row in is_done.nonzero().flatten().tolist():
            results[sentences[row]] = [n for n in grown[row, winners[row], 1:].tolist() if n != PAD]
        if is_done.all():
            break
        rows = parents[~is_done].flatten()
        sentences, scores, tokens = (
            sentences[~is_done],
            best[~is_done],
            grown[~is_done].flatten(0, 1),
        )
        if beam > 1 or is_done.any():
            memory, real = memory[rows], real[rows]
            if cache:
                cache.select(rows)
    return results


def _allowed(log_probs: Tensor, last: Tensor, must_end: bool) -> Tensor:
    """Limit the next tokens. A hypothesis that has ended may only be padded, at no cost."""
    words = torch.arange(log_probs.shape[1], device=last.device)
    open_steps = log_probs.masked_fill(words != END if must_end else words < END, -torch.inf)
    padding = torch.where(words == PAD, 0.0, -torch.inf).to(log_probs)
    return torch.where(((last == END) | (last == PAD))[:, None], padding, open_steps)
