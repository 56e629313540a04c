"""A measure: how often the next token is among the model's likeliest."""

from typing import Any

from satlab.model import UNSCORED, Transformer


def next_token(model: Transformer, batches: list[Any]) -> dict[str, float]:
    first, among_five, scored = 0, 0, 0
    for inputs, targets, documents in batches:
        hits = model(inputs, documents=documents).topk(5).indices == targets.unsqueeze(-1)
        first += hits[..., 0].sum().item()
        among_five += hits.sum().item()
        scored += (targets != UNSCORED).sum().item()
    return {"acc": first / scored, "acc_top5": among_five / scored}
