"""Check a trained model's decoding cache against its whole pass."""

import torch

from satlab.model import Cache, Transformer
from satlab.model.draws import global_seed
from satlab.model.holdings import unchanged
from satlab.spec.plugins import explain_failure

ROWS = 2
FIRST_SINGLES, LATER_SINGLES = 136, 8  # The first cross the ends of chunks up to 128 tokens long.
TOLERANCE = 1e-4  # of the largest hidden state, in float32


def find_cache_fault(model: Transformer, seq_len: int) -> str | None:
    """The model may be sharded, so every rank must call this. It leaves the model as it is."""
    device, was_training = model.embedding.device, model.training
    tokens = torch.randint(model.spec.vocab_size, (ROWS, seq_len), generator=torch.Generator())
    tokens = tokens.to(device)
    with (
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        global_seed(0, device),
        unchanged(model),
    ):
        whole = model.eval().hidden_states(tokens)
        try:
            gap = max(_gap(model, tokens, ends, whole) for ends in _ways_to_cut(seq_len))
        except Exception as error:
            return f"Decoding with the cache fails: {explain_failure(error)}"
        finally:
            model.train(was_training)
    if gap <= TOLERANCE:
        return None
    return f"With the cache, the hidden states are off by up to {gap:.2g} times their size."


def without_cache(fault: str) -> str:
    return f"{fault} So the model is decoded without its cache, which is slower."


def _ways_to_cut(length: int) -> list[list[int]]:
    """Where the pieces end: after no prompt, a short one and one that nearly fills the context."""
    prompts = {1: FIRST_SINGLES}
    for prompt in (length // 3, length - LATER_SINGLES):
        if prompt > 1:
            prompts[prompt] = LATER_SINGLES
    return [[*range(prompt, min(length, prompt + more) + 1)] for prompt, more in prompts.items()]


def _gap(model: Transformer, tokens: torch.Tensor, ends: list[int], whole: torch.Tensor) -> float:
    cache = Cache()
    pieces = [model.hidden_states(tokens[:, cache.length : end], cache=cache) for end in ends]
    gaps = (torch.cat(pieces, dim=1) - whole[:, : ends[-1]]).abs() / whole.abs().max()
    return float(gaps.nan_to_num(torch.inf).max())
