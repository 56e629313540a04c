"""A last look at a trained model, for a leak that its parts have opened during training."""

import torch

from satlab.model import Transformer
from satlab.model.draws import global_seed

MAX_LENGTH = 512
CUT_SHARES = (0.23, 0.37, 0.53, 0.71, 0.89)
TOLERANCE = 0.01  # of the hidden states' usual size


@torch.no_grad()
def find_late_leak(model: Transformer, seq_len: int) -> str | None:
    """The model may be sharded, so every rank must call this. It leaves the model as it is.

    Rounding can flip a token's choice of experts, so most cuts must show the leak.
    """
    length, vocab, generator = min(seq_len, MAX_LENGTH), model.spec.vocab_size, torch.Generator()
    device, moves = model.embedding.device, []

    def hidden_states(tokens: torch.Tensor) -> torch.Tensor:
        with global_seed(0, device):
            return model.hidden_states(tokens.to(device))

    for share in CUT_SHARES:
        tokens, others = torch.randint(vocab, (2, 1, length), generator=generator)
        cut = max(1, round(share * length))
        others[:, :cut] = tokens[:, :cut]
        whole, replaced = (hidden_states(ids)[:, :cut] for ids in (tokens, others))
        moves.append(float((whole - replaced).abs().max() / whole.square().mean().sqrt()))
    if (typical := sorted(moves)[len(moves) // 2]) > TOLERANCE:
        return (
            "The trained model sees the future: replacing later tokens moves earlier hidden states "
            f"by {typical:.2g} times their size. `satlab audit run=DIR` names the layer."
        )
    return None
