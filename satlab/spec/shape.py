"""An architecture at a shape gives a model spec."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from satlab.spec.config import Arch, Imported, Size
from satlab.spec.model import (
    MIXER_OPTIONS,
    ArchOptions,
    GateSpec,
    LayerSpec,
    Mamba2Spec,
    ModelSpec,
    PluginSpec,
)
from satlab.spec.plugins import load_class, source_digest


@dataclass(frozen=True)
class Shape:
    layers: int
    d_model: int
    heads: int
    kv_heads: int
    d_ff: int

    @classmethod
    def of(cls, size: Size) -> Self:
        return cls(size.layers, size.d_model, size.heads, size.kv_heads, size.d_ff)

    @property
    def group_width(self) -> int:
        """The width of one key-value head's query heads: the step by which the width changes."""
        return self.d_model // self.kv_heads

    def with_width(self, d_model: int) -> Self:
        """Add or remove heads of the same size, and keep d_ff in proportion."""
        if d_model == self.d_model:
            return self
        kv_heads = d_model // self.group_width
        return replace(
            self,
            d_model=d_model,
            heads=self.heads // self.kv_heads * kv_heads,
            kv_heads=kv_heads,
            d_ff=max(d_model, round(self.d_ff * d_model / self.d_model)),
        )


def model_spec(
    arch: Arch, shape: Shape, vocab_size: int, seq_len: int, imported: Imported | None = None
) -> ModelSpec:
    stack, readers = arch.stack(shape.layers), range(1, shape.layers)
    options = {one.name: getattr(arch, one.name) for one in fields(ArchOptions)}
    # An option that no part of this model uses is left off, so that it is no part of the arm.
    for key in {"gate"}.union(*MIXER_OPTIONS.values()):
        del options[key]
    options |= mixer_options(arch, stack, seq_len)
    if arch.values == "selective":
        readers = readers[-(arch.gate.last_layers or shape.layers) :]
        options["gate"] = GateSpec(**arch.gate.model_dump(exclude={"last_layers"}))
    options["vocab_size"] = vocab_size
    options |= {key: value for key, value in imported or () if key != "sha256"}
    able = {mixer: has_values(arch, mixer) for mixer in set(stack)}
    kinds = {
        (mixer, reads): LayerSpec(
            mixer=mixer,
            ffn=arch.ffn,
            d_ff=0 if arch.ffn == "none" else shape.d_ff,
            values=arch.values if reads and able[mixer] else "none",
        )
        for mixer in able
        for reads in (False, True)
    }
    return ModelSpec(
        d_model=shape.d_model,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        layers=tuple(kinds[mixer, index in readers] for index, mixer in enumerate(stack)),
        plugins=plugin_specs(arch, [*stack, arch.ffn, arch.values, arch.residual]),
        **options,
    )


def mixer_options(arch: Arch, mixers: Iterable[str], seq_len: int) -> dict[str, Any]:
    """The options that `mixers` use, with the defaults that follow from the context."""
    used = {key for mixer in set(mixers) for key in MIXER_OPTIONS.get(mixer, ())}
    block = arch.block or default_block(seq_len)
    filled_in = {
        "window": arch.window or max(2, seq_len // 8),
        "block": block,
        "top_blocks": arch.top_blocks or max(1, seq_len // 8 // block),
        "mamba2": Mamba2Spec(**dict(arch.mamba2)),
    }
    return {key: filled_in.get(key, getattr(arch, key)) for key in used}


def default_block(seq_len: int) -> int:
    """The square root, which leaves `compress` the fewest keys, rounded down to a power of two."""
    return max(2, 1 << math.isqrt(seq_len).bit_length() - 1)


def plugin_specs(arch: Arch, used: Sequence[str]) -> tuple[PluginSpec, ...]:
    specs = []
    for name in sorted(arch.plugins.keys() & used):
        source, _, class_name = arch.plugins[name].target.rpartition(":")
        specs.append(
            PluginSpec(
                name=name,
                class_name=class_name,
                source=source,
                source_sha256=source_digest(source),
                options=arch.plugins[name].model_dump(mode="json", exclude={"target"}),
            )
        )
    return tuple(specs)


def has_values(arch: Arch, mixer: str) -> bool:
    return mixer in MIXER_OPTIONS or bool(load_class(plugin_specs(arch, [mixer])[0]).has_values)
