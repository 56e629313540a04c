"""The causality audit of a translator: later target tokens must move nothing earlier."""

import torch
from torch import Tensor

from satlab.checks.probe import ROWS, TOLERANCE, Probe
from satlab.distill.models.translator import Translator
from satlab.distill.pairs.words import UNKNOWN
from satlab.evaluation.hooks import recorded_outputs
from satlab.runs.evaluations import AuditOutcome

PARTS = {"own": "self-attention", "cross": "cross-attention"}


@torch.no_grad()
def audit_translator(model: Translator, length: int) -> AuditOutcome:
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

    def activations(target: Tensor, _cut: int) -> dict[str, Tensor]:
        with recorded_outputs(modules) as outputs:
            model.decode(target, memory, real)
        return outputs

    probe = Probe(activations, inputs, others)
    for cut in range(1, length):
        for where, move in probe.moves(cut).items():
            if not torch.cat(move).isfinite().all() or not move.responds:
                reason = where.format("ignores its input or is not finite")
                return AuditOutcome(outcome="inconclusive", detail=f"{reason}.")
            if move.is_leak:
                moved = move.before.max()
                return AuditOutcome(
                    outcome="leak",
                    detail=f"{where.format('sees the future')}. Replacing the target from position "
                    f"{cut} on moved an earlier output by {moved:.2g}. Both count from 0.",
                )
    return AuditOutcome(
        outcome="clean",
        detail=f"At every cut in {length} target tokens, no output before the cut moved by over "
        f"{TOLERANCE:g}, and outputs after it changed.",
    )
