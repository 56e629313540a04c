"""The causality audit of a translator: later target tokens must move nothing earlier."""

import torch
from torch import Tensor

from satlab.distill.models.translator import Translator
from satlab.distill.pairs.words import UNKNOWN
from satlab.evaluation.audit.causality import ROWS, TOLERANCE
from satlab.evaluation.hooks import on_outputs
from satlab.runs.evaluations import Verdict

PARTS = {"own": "self-attention", "cross": "cross-attention"}


@torch.no_grad()
def audit_translator(model: Translator, length: int) -> Verdict:
    generator, device = torch.Generator().manual_seed(0), model.target_embedding.device
    source, inputs = (
        torch.randint(UNKNOWN, len(table), (ROWS, length), generator=generator).to(device)
        for table in (model.source_embedding, model.target_embedding)
    )
    others = UNKNOWN + (inputs - UNKNOWN + 1) % (len(model.target_embedding) - UNKNOWN)
    memory, real = model.encode(source), torch.ones_like(source, dtype=torch.bool)
    modules = {
        f"Layer {layer} of the decoder {{}}, in its {title}": block.get_submodule(part)
        for layer, block in enumerate(model.decoder)
        for part, title in PARTS.items()
    }

    def activations(cut: int) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        with on_outputs(modules, found.__setitem__):
            model.decode(torch.cat((inputs[:, :cut], others[:, cut:]), dim=1), memory, real)
        return found

    original = activations(length)
    for cut in range(1, length):
        for where, output in activations(cut).items():
            move = (output - original[where]).abs().amax((0, 2))
            if not move.isfinite().all() or move[cut:].max() <= TOLERANCE:
                reason = where.format("ignores its input or is not finite")
                return Verdict(outcome="inconclusive", detail=f"{reason}.")
            if (moved := move[:cut].max()) > TOLERANCE:
                return Verdict(
                    outcome="leak",
                    detail=f"{where.format('sees the future')}. Replacing the target from position "
                    f"{cut} on moved an earlier output by {moved:.2g}. Both count from 0.",
                )
    return Verdict(
        outcome="clean",
        detail=f"At every cut in {length} target tokens, no output before the cut moved by over "
        f"{TOLERANCE:g}, and outputs after it changed.",
    )
