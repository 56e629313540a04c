"""The cost and the memory of each built-in part.

A plug-in has its cost on its class. These lie apart from their classes, since `describe` and
matching would otherwise wait seconds for torch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from satlab.spec.costs import Cost
from satlab.spec.model import Axis, LayerSpec, ModelSpec

CostFunction = Callable[[ModelSpec, LayerSpec, int], Cost]  # the last argument is the context


class BuiltInMixer(NamedTuple):
    """The bytes are those that it keeps beyond `full`'s, for each token and unit of width."""

    cost: CostFunction  # without its access to the first layer's values
    plain_bytes: tuple[int, int]  # in float32 and bf16; measured with heads of 32 and 64
    fast_bytes: tuple[int, int]  # with a GPU's kernels in bf16, eager and compiled
    has_dense_mask: bool = False  # in plain torch, between documents
    value_readers: int = 1


def _projections(spec: ModelSpec, norm_width: int | None = None) -> Cost:
    matrices = 2 * spec.d_model * (spec.heads + spec.kv_heads) * spec.head_dim
    norms = 2 * (norm_width or spec.head_dim) if spec.qk_norm else 0
    return Cost(matrices=matrices, vectors=norms)


def _attention(spec: ModelSpec, seq_len: int, keys: int, reached_after: int) -> Cost:
    """Attention over `keys` keys, whose number grows evenly for `reached_after` tokens."""
    work = 12 * spec.heads * spec.head_dim * keys
    return Cost(work=work, masked_work=work * reached_after // (2 * seq_len))


def _window(spec: ModelSpec, seq_len: int) -> Cost:
    window = min(spec.window or 0, seq_len)
    return _attention(spec, seq_len, window, window)


def _full(spec: ModelSpec, _layer: LayerSpec, seq_len: int) -> Cost:
    return _projections(spec) + _attention(spec, seq_len, seq_len, seq_len)


def _sliding(spec: ModelSpec, _layer: LayerSpec, seq_len: int) -> Cost:
    return _projections(spec) + _window(spec, seq_len)


def _differential(spec: ModelSpec, _layer: LayerSpec, seq_len: int) -> Cost:
    attention = _attention(spec, seq_len, seq_len, seq_len)
    return _projections(spec, spec.head_dim // 2) + attention + Cost(vectors=2 * spec.head_dim)


def _gated(spec: ModelSpec, layer: LayerSpec, seq_len: int) -> Cost:
    return _full(spec, layer, seq_len) + Cost(matrices=spec.d_model**2, vectors=spec.d_model)


def _linear(spec: ModelSpec, _layer: LayerSpec, _seq_len: int) -> Cost:
    return _projections(spec) + Cost(work=6 * (spec.heads + spec.kv_heads) * spec.head_dim**2)


def _compress(spec: ModelSpec, _layer: LayerSpec, seq_len: int) -> Cost:
    block = spec.block or 1
    keys = math.ceil(seq_len / block) - 1 + min(block, seq_len)
    return _projections(spec) + _attention(spec, seq_len, keys, seq_len)


def _nsa(spec: ModelSpec, _layer: LayerSpec, seq_len: int) -> Cost:
    block = spec.block or 1
    summaries = math.ceil(seq_len / block) - 1
    chosen = min(spec.top_blocks or 0, summaries) * block
    coarse = _attention(spec, seq_len, summaries, seq_len)
    fine = _attention(spec, seq_len, chosen, chosen)
    gates = Cost(matrices=3 * spec.heads * spec.d_model)
    return _projections(spec) + coarse + fine + _window(spec, seq_len) + gates


def _hybrid(spec: ModelSpec, layer: LayerSpec, seq_len: int) -> Cost:
    branches = _nsa(spec, layer, seq_len) + _differential(spec, layer, seq_len)
    return branches + Cost(vectors=spec.d_model + 1)


def _mamba2(spec: ModelSpec, _layer: LayerSpec, _seq_len: int) -> Cost:
    options = spec.mamba2
    inner, heads = options.expand * spec.d_model, options.expand * spec.heads
    convolved = inner + 2 * options.state
    return Cost(
        matrices=spec.d_model * (2 * inner + convolved + heads),
        vectors=convolved * (options.kernel + 1) + 3 * heads + inner,
        work=6 * convolved * options.kernel + 12 * inner * options.state,
    )


def _gated_delta(spec: ModelSpec, _layer: LayerSpec, _seq_len: int) -> Cost:
    width, key_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    taps = 4 * (2 * key_width + width)
    return Cost(
        matrices=spec.d_model * (2 * key_width + 3 * width + 2 * spec.heads),
        vectors=taps + 2 * spec.heads + spec.head_dim,
        work=6 * taps + 18 * width * spec.head_dim,
    )


def _swiglu(spec: ModelSpec, layer: LayerSpec, _seq_len: int) -> Cost:
    return Cost(matrices=3 * spec.d_model * layer.d_ff)


def _experts(spec: ModelSpec, layer: LayerSpec, seq_len: int) -> Cost:
    moe, one = spec.moe, _swiglu(spec, layer, seq_len).matrices
    return Cost(
        matrices=one * (moe.experts + moe.shared) + moe.experts * spec.d_model,
        inactive=one * (moe.experts - moe.top_k),
    )


def _selective(spec: ModelSpec, _layer: LayerSpec, _seq_len: int) -> Cost:
    if spec.gate.shared:
        return Cost(vectors=spec.kv_heads)
    matrices = spec.d_model * spec.kv_heads
    if hidden := spec.gate.hidden:
        matrices = hidden * (spec.d_model + spec.kv_heads)
    return Cost(matrices=matrices, vectors=spec.kv_heads if spec.gate.bias else 0)


def _nothing(*_: object) -> Cost:
    return Cost()


def _one_scalar(*_: object) -> Cost:
    return Cost(vectors=1)


MIXERS = {
    "full": BuiltInMixer(_full, (0, 0), (0, 0), has_dense_mask=True),
    "sliding": BuiltInMixer(_sliding, (14, 22), (0, 0)),
    "differential": BuiltInMixer(_differential, (17, 18), (18, 18), has_dense_mask=True),
    "mamba2": BuiltInMixer(_mamba2, (160, 115), (50, 37)),
    "gated": BuiltInMixer(_gated, (16, 14), (14, 4), has_dense_mask=True),
    "linear": BuiltInMixer(_linear, (51, 36), (30, 7)),
    "compress": BuiltInMixer(_compress, (20, 28), (0, 0)),
    "nsa": BuiltInMixer(_nsa, (40, 41), (21, 13)),
    "hybrid": BuiltInMixer(_hybrid, (100, 97), (80, 50), has_dense_mask=True, value_readers=2),
    "gated_delta": BuiltInMixer(_gated_delta, (146, 138), (38, 31)),
}
COSTS: dict[Axis, dict[str, CostFunction]] = {
    "mixer": {name: mixer.cost for name, mixer in MIXERS.items()},
    "ffn": {"swiglu": _swiglu, "moe": _experts, "none": _nothing},
    "values": {
        "none": _nothing,
        "static": _one_scalar,
        "selective": _selective,
        "pool": _selective,
    },
    "residual": {"plain": _nothing, "gated": _one_scalar, "rezero": _one_scalar, "none": _nothing},
}


def nearest_built_in(spec: ModelSpec, mixer: str) -> BuiltInMixer:
    """The mixer's own entry. A plug-in is taken for full attention."""
    return MIXERS["full" if spec.plugin("mixer", mixer) else mixer]
