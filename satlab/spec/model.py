"""The model spec: all that is needed to build or count a model, with one entry per layer.

Defaults are left out of an arm's hash and of stored specs, so they must never change.
"""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, Self

Axis = Literal["mixer", "ffn", "values", "residual"]
Norm = Literal["rms", "zero_centred"]
GateActivation = Literal["relu", "sigmoid", "tanh", "identity", "softmax", "softmax_sigmoid"]
GateEntry = Literal["values", "output"]

# Each built-in mixer, and the fields of `ModelSpec` that it alone needs.
MIXER_OPTIONS: dict[str, tuple[str, ...]] = {
    "full": (),
    "sliding": ("window",),
    "differential": (),
    "mamba2": ("mamba2",),
    "gated": (),
    "linear": (),
    "compress": ("block",),
    "nsa": ("window", "block", "top_blocks"),
    "hybrid": ("window", "block", "top_blocks"),
    "gated_delta": (),
}
BUILT_IN: dict[Axis, tuple[str, ...]] = {
    "mixer": tuple(MIXER_OPTIONS),
    "ffn": ("swiglu", "none"),
    "values": ("none", "static", "selective"),
    "residual": ("plain", "gated", "rezero", "none"),
}

UNSCORED = -100  # a target that the loss leaves out
# The loss works in chunks. Small ones stay in a CPU's cache, and a GPU needs large ones.
CPU_CHUNK_TOKENS = 256
GPU_CHUNK_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class GateSpec:
    """SATFormer's gate on the first layer's values."""

    activation: GateActivation = "relu"
    bias: bool = False
    hidden: int | None = None  # width of a hidden layer in the gate
    shared: bool = False  # one learned gate per head, for all tokens
    enters: GateEntry = "values"  # before attention, or added to its output


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec:
    state: int = 64
    expand: int = 2
    kernel: int = 4


@dataclass(frozen=True, kw_only=True)
class RopeStretch:
    """Llama 3's: a pair that turns fewer than `slow_turns` times in `context` tokens is slowed by
    `factor`, one that turns more than `fast_turns` times is kept, and those between are blended."""

    factor: float
    context: int
    slow_turns: float
    fast_turns: float


@dataclass(frozen=True, kw_only=True)
class PluginSpec:
    """A class or function from outside satlab, and the name by which the config refers to it."""

    name: str
    class_name: str
    # A module or a .py file. Where code lives is no part of an arm, so this is not stored.
    source: str = field(default="", metadata={"stored": False})
    source_sha256: str | None = None
    options: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: str = "full"
    ffn: str = "swiglu"
    d_ff: int = 0
    values: str = "none"


@dataclass(frozen=True, kw_only=True)
class ArchOptions:
    """Each field is both a key under `arch` in the config and a field of `ModelSpec`."""

    residual: str = "plain"
    norm: Norm = "rms"
    sandwich_norm: bool = False
    qk_norm: bool = True
    rope_base: float = 10_000.0
    scale_embedding: bool = False
    init_std: float = 0.02
    depth_scaled_init: bool = False
    gate: GateSpec = GateSpec()
    window: int | None = None
    block: int | None = None
    top_blocks: int | None = None
    mamba2: Mamba2Spec = Mamba2Spec()


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ArchOptions):
    vocab_size: int
    d_model: int
    heads: int
    kv_heads: int
    layers: tuple[LayerSpec, ...]
    plugins: tuple[PluginSpec, ...] = ()
    # Imported checkpoints set the last four.
    norm_eps: float = 1e-6
    head_size: int | None = None  # where it is not d_model / heads
    tied_head: bool = True
    rope_stretch: RopeStretch | None = None

    def __post_init__(self) -> None:
        if (self.head_size or self.d_model / self.heads) % 2 or self.heads % self.kv_heads:
            raise ValueError("d_model must be a multiple of 2 * heads, and heads of kv_heads.")
        if self.head_size and self.mixers != ("full",):
            raise ValueError("Only full attention takes a head_size.")
        if not self.layers or self.layers[0].values != "none":
            raise ValueError("A model needs a first layer, and that layer has values='none'.")
        for mixer in self.mixers:
            if missing := [key for key in MIXER_OPTIONS.get(mixer, ()) if not getattr(self, key)]:
                raise ValueError(f"The mixer {mixer} needs {' and '.join(missing)}.")

    @property
    def head_dim(self) -> int:
        return self.head_size or self.d_model // self.heads

    @property
    def d_ff(self) -> int:
        """The widest feed-forward; 0 in an attention-only model."""
        return max(layer.d_ff for layer in self.layers)

    @property
    def mixers(self) -> tuple[str, ...]:
        """The names of the mixers, each once, in order of first use."""
        return tuple(dict.fromkeys(layer.mixer for layer in self.layers))

    def plugin(self, axis: Axis, name: str) -> PluginSpec | None:
        """The plug-in of that name, or None if the name is built in."""
        if name in BUILT_IN[axis]:
            return None
        for plugin in self.plugins:
            if plugin.name == name:
                return plugin
        raise ValueError(f"{axis}={name} is neither a plug-in nor in {', '.join(BUILT_IN[axis])}.")

    def to_dict(self) -> dict[str, Any]:
        return dict(_without_defaults(self))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "layers": tuple(LayerSpec(**layer) for layer in stored["layers"]),
            "gate": GateSpec(**stored.get("gate", {})),
            "mamba2": Mamba2Spec(**stored.get("mamba2", {})),
            "plugins": tuple(PluginSpec(**plugin) for plugin in stored.get("plugins", ())),
        }
        if stretch := stored.get("rope_stretch"):
            nested["rope_stretch"] = RopeStretch(**stretch)
        return cls(**stored | nested)


def _without_defaults(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_without_defaults(item) for item in value]
    if is_dataclass(value):
        return {
            one.name: _without_defaults(getattr(value, one.name))
            for one in fields(value)
            if getattr(value, one.name) != one.default and one.metadata.get("stored", True)
        }
    return value
