"""Sequence mixers, by the name that a layer's spec gives."""

from satlab.model.mixers.attention import Attention, Gated, Sliding
from satlab.model.mixers.base import Mixer
from satlab.model.mixers.compress import Compress
from satlab.model.mixers.differential import Differential
from satlab.model.mixers.gated_delta import GatedDelta
from satlab.model.mixers.linear import LinearAttention
from satlab.model.mixers.mamba2 import Mamba2
from satlab.model.mixers.nsa import Hybrid, NativeSparse

MIXERS: dict[str, type[Mixer]] = {
    "full": Attention,
    "sliding": Sliding,
    "differential": Differential,
    "mamba2": Mamba2,
    "gated": Gated,
    "linear": LinearAttention,
    "compress": Compress,
    "nsa": NativeSparse,
    "hybrid": Hybrid,
    "gated_delta": GatedDelta,
}
