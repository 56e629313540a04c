"""The inputs on which a mixer's fast kernel is tried, chosen so that a fault in it shows."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from satlab.checks.causality import randomise_zeros
from satlab.model import Context, ModelSpec
from satlab.model.draws import global_seed
from satlab.model.init import initialise
from satlab.model.mixers import MIXERS
from satlab.model.mixers.delta_rule import delta_rule
from satlab.model.mixers.scan import scan
from satlab.model.part import build

ROWS = 2


class Trial(NamedTuple):
    run: Callable[[Context], Tensor]
    inputs: dict[str, Tensor]  # whose gradients are compared


def mixer_trial(spec: ModelSpec, name: str, length: int, device: torch.device) -> Trial:
    is_built_in = not spec.plugin("mixer", name)
    if name == "mamba2" and is_built_in:
        return _scan_trial(spec, length, device)
    if name == "gated_delta" and is_built_in:
        return _delta_rule_trial(spec, length, device)
    # With weights of this size, the scores are of order 1 and every key matters.
    spec = replace(spec, init_std=spec.d_model**-0.5)
    # Late layers of `differential` subtract nearly equal maps, which magnifies rounding.
    index = 0 if is_built_in else [layer.mixer for layer in spec.layers].index(name)
    with global_seed(0):
        mixer = build(MIXERS, name, spec, index, "mixer")
    initialise(mixer, seed=0)
    randomise_zeros(mixer)
    mixer.to(device).eval()
    x = drawn((ROWS, length, spec.d_model), device)
    matrices = {key: p for key, p in mixer.named_parameters() if p.ndim == 2 and p.requires_grad}
    return Trial(lambda context: mixer(x, context, None, None)[0], {"the input": x, **matrices})


def _scan_trial(spec: ModelSpec, length: int, device: torch.device) -> Trial:
    """Try Mamba-2's scan alone, since the whole mixer's skip connection would drown it out."""
    heads = spec.mamba2.expand * spec.heads
    q, k = (drawn((ROWS, length, 1, 1, spec.mamba2.state), device, seed) for seed in (2, 3))
    v = drawn((ROWS, length, 1, heads, spec.head_dim), device)
    decay = _drawn_log_decay(v.shape[:-1], device)
    inputs = {"q": q, "k": k, "v": v, "the decay": decay}
    return Trial(lambda context: scan(q, k, v, decay, context, None), inputs)


def _delta_rule_trial(spec: ModelSpec, length: int, device: torch.device) -> Trial:
    """Try the rule alone, since the decay and beta are a small part of the mixer's gradients."""
    shape = (ROWS, length, spec.kv_heads, spec.head_dim)
    # After SiLU the keys overlap, as the mixer's do. Otherwise there would be little to correct.
    q, k = (F.normalize(F.silu(drawn(shape, device, seed)), dim=-1) for seed in (2, 3))
    v = drawn((ROWS, length, spec.heads, spec.head_dim), device)
    decay, beta = _drawn_log_decay(v.shape[:-1], device), drawn(v.shape[:-1], device, 5).sigmoid()
    inputs = {"q": q, "k": k, "v": v, "the decay": decay, "beta": beta}
    return Trial(lambda context: delta_rule(q, k, v, decay, beta, context, None), inputs)


def _drawn_log_decay(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Draw decays whose heads, the last dimension, go from a long memory to a short one."""
    rates = torch.logspace(-3, 0, shape[-1], device=device)
    return (-rates * drawn(shape, device, 4).abs()).detach().requires_grad_()


def drawn(shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(device).requires_grad_()


def packed_documents(length: int) -> Tensor:
    """Two rows of document ids: one with single tokens and cuts at a tile's edge, one whole."""
    starts = torch.tensor([1, 2, 5, 64, 127, 256, length // 2 + 3])
    first_row = (torch.arange(length)[:, None] >= starts).sum(1)
    return torch.stack((first_row, torch.zeros_like(first_row)))
