"""The model spec: all that is needed to build or count a model, with one entry per layer.

Defaults are left out of an arm's hash and of stored specs, so they must never change.
"""

import math
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal, Self

from satlab.spec.built_in import BUILT_IN, MIXERS, Axis

Norm = Literal["rms", "zero_centred", "layer"]
GateActivation = Literal["relu", "sigmoid", "tanh", "identity", "softmax", "softmax_sigmoid"]
GateEntry = Literal["values", "output"]

# The fields of `ModelSpec` that only some of the parts other than mixers need.
PART_OPTIONS: dict[tuple[Axis, str], tuple[str, ...]] = {
    (axis, name): entry.options
    for axis, entries in BUILT_IN.items()
    for name, entry in entries.items()
    if axis != "mixer" and entry.options
}

# The places for a wrapper. Each is a key under `arch`, and the wrapper's name in its block.
WRAPPER_PLACES = {
    "before_mixer": "before each mixer",
    "after_mixer": "after each mixer",
    "before_ffn": "before each feed-forward",
    "after_ffn": "after each feed-forward",
}
WRAPPER_SITES = tuple(WRAPPER_PLACES)

UNSCORED = -100  # a target that the loss leaves out
# The loss works in chunks. Small ones stay in a CPU's cache, and a GPU needs large ones.
CPU_CHUNK_TOKENS = 256
GPU_CHUNK_TOKENS = 8192


def chunk_size(on_gpu: bool, width: int) -> int:
    """Each chunk reads the whole head and its gradient, so a wider head takes larger chunks."""
    return GPU_CHUNK_TOKENS if on_gpu else max(CPU_CHUNK_TOKENS, 2 ** (width - 1).bit_length())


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
    """The options of the `mamba2` mixer."""

    state: int = 64
    expand: int = 2
    kernel: int = 4


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec:
    """The options of the `gated_delta` mixer."""

    double_beta: bool = False  # so that a token can flip the state's sign (arXiv 2411.12537)


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    experts: int = 8
    top_k: int = 2
    shared: bool = False  # one more expert, which every token uses
    router: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True  # so that the chosen experts' weights add up to `scale`
    scale: float = 1.0
    balance: Literal["bias", "loss", "none"] = "bias"
    bias_rate: float = 0.001
    loss_weight: float = 0.01
    z_loss: float | None = None


@dataclass(frozen=True, kw_only=True)
class PoolSpec:
    layers: int = 2


@dataclass(frozen=True, kw_only=True)
class DenseFormerSpec:
    dilation: int = 1
    period: int = 1

    def sources(self, block: int) -> range:
        """The outputs that are averaged after `block`, from 1. The embedding is number 0."""
        if block % self.period:
            return range(0)
        return range(block % self.dilation, block + 1, self.dilation)


@dataclass(frozen=True, kw_only=True)
class HyperSpec:
    streams: int = 4
    dynamic: bool = True


@dataclass(frozen=True, kw_only=True)
class ManifoldSpec:
    streams: int = 4


@dataclass(frozen=True, kw_only=True)
class MuddSpec:
    extra_norms: bool = False
    reallocate: bool = False  # d_ff grows with depth

    @staticmethod
    def ways_and_width(block: int, blocks: int) -> tuple[int, int]:
        """The number of mixtures after `block`, from 1, and the width of their hidden layer."""
        return 1 if block == blocks else 4, 64 * (4 * (block + 1) // 64 + 1)


@dataclass(frozen=True, kw_only=True)
class AttentionResidualsSpec:
    group: int = 1  # sublayers whose outputs are added up into one source


@dataclass(frozen=True, kw_only=True)
class LoopSpec:
    """All blocks but the first `before` and the last `after` run `times` times, as one stack."""

    times: int = 1
    before: int = 0
    after: int = 0


@dataclass(frozen=True, kw_only=True)
class RopeStretch:
    """Llama 3's: a pair that turns fewer than `slow_turns` times in `context` tokens is slowed by
    `factor`, one that turns more than `fast_turns` times is kept, and those between are blended."""

    factor: float
    context: int
    slow_turns: float
    fast_turns: float


@dataclass(frozen=True)
class SourceFile:
    path: str
    text: str
    # If it has changed since this process began, Python may have imported an older text.
    is_recent: bool = field(default=False, compare=False)

    @property
    def is_package(self) -> bool:
        return self.path.endswith("/__init__.py")


@dataclass(frozen=True)
class PluginCode:
    """A plug-in runs from these texts, in any process, so a later edit cannot reach a job."""

    entry: str  # the module that has the class or function
    digest: str | None  # None for torch's own classes, which count by their name
    modules: dict[str, SourceFile]  # the local ones, by name; none if the entry is a library's
    libraries: tuple[str, ...]  # the installed ones that they import


@dataclass(frozen=True, kw_only=True)
class PluginSpec:
    """A class or function from outside satlab, and the name by which the config refers to it."""

    name: str
    class_name: str
    # A module or a .py file. Where code lives is not part of an arm, so this is not stored.
    source: str = field(default="", metadata={"stored": False})
    source_sha256: str | None = None  # stands for the code in the arm's hash
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    sets_own_values: bool = False  # of parameters that satlab would otherwise initialise
    axis: Axis | None = None  # only where the model has a built-in part of the same name too
    code: PluginCode | None = field(default=None, hash=False, metadata={"stored": False})

    @property
    def is_callback(self) -> bool:
        """A callback may only watch, so it is no part of an arm."""
        return self.name.startswith("callbacks.")


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """The parts of one layer."""

    mixer: str = "full"
    ffn: str = "swiglu"
    d_ff: int = 0
    values: str = "none"


@dataclass(frozen=True, kw_only=True)
class BaseShape:
    """The shape at which the rates and the initial values hold, under muP or CompleteP."""

    d_model: int
    heads: int
    kv_heads: int
    d_ff: int  # of the widest feed-forward
    layers: int  # with a loop's repeats; the model's own under muP


@dataclass(frozen=True, kw_only=True)
class WholeSpec:
    """A model that comes in whole. It is its spec's one plug-in, and the spec has no layers."""

    seq_len: int
    is_hf: bool = False  # The plug-in's options are then a config of Transformers.
    # These patterns correct the rules that find each kind of parameter, and the blocks.
    embeddings: tuple[str, ...] = ()
    matrices: tuple[str, ...] = ()
    vectors: tuple[str, ...] = ()
    blocks: tuple[str, ...] | None = field(default=None, metadata={"stored": False})


@dataclass(frozen=True, kw_only=True)
class ArchOptions:
    """Each field is both a key under `arch` in the config and a field of `ModelSpec`."""

    residual: str = "plain"
    stream: str = "plain"
    before_mixer: str = "none"
    after_mixer: str = "none"
    before_ffn: str = "none"
    after_ffn: str = "none"
    loop: LoopSpec = LoopSpec()
    tied_head: bool = True
    logit_cap: float | None = None
    norm: Norm = "rms"
    norm_place: Literal["pre", "post"] = "pre"
    sandwich_norm: bool = False
    qk_norm: bool = True
    positions: Literal["rope", "learned", "none"] = "rope"
    rope_base: float = 10_000.0
    rope_share: float = 1.0
    scale_embedding: bool = False
    init_std: float = 0.02
    depth_scaled_init: bool = False
    output_init_scale: float = 1.0
    gate: GateSpec = GateSpec()
    window: int | None = None
    block: int | None = None
    top_blocks: int | None = None
    mamba2: Mamba2Spec = Mamba2Spec()
    gated_delta: GatedDeltaSpec = GatedDeltaSpec()
    moe: ExpertsSpec = ExpertsSpec()
    pool: PoolSpec = PoolSpec()
    denseformer: DenseFormerSpec = DenseFormerSpec()
    hyper: HyperSpec = HyperSpec()
    mhc: ManifoldSpec = ManifoldSpec()
    muddformer: MuddSpec = MuddSpec()
    attnres: AttentionResidualsSpec = AttentionResidualsSpec()


# The parts' options that have keys of their own, and the class of each. The loop is no part's.
SECTIONS: dict[str, type] = {
    option.name: type(option.default)
    for option in fields(ArchOptions)
    if is_dataclass(option.default) and option.name != "loop"
}


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ArchOptions):
    """All that is needed to build a model."""

    vocab_size: int
    d_model: int
    heads: int
    kv_heads: int
    layers: tuple[LayerSpec, ...]
    plugins: tuple[PluginSpec, ...] = ()
    whole: WholeSpec | None = None
    base: BaseShape | None = None  # None where it is the model's own shape
    learned_positions: int = 0  # the rows of their table
    # Imported checkpoints set the last three.
    norm_eps: float = 1e-6
    head_size: int | None = None  # where it is not d_model / heads
    rope_stretch: RopeStretch | None = None

    def __post_init__(self) -> None:
        if self.whole:
            return
        if (self.head_size or self.d_model / self.heads) % 2 or self.heads % self.kv_heads:
            raise ValueError("d_model must be a multiple of 2 * heads, and heads of kv_heads.")
        if self.head_size and self.mixers != ("full",):
            raise ValueError("Only full attention takes a head_size.")
        if not self.layers or self.layers[0].values != "none":
            raise ValueError("A model needs a first layer, and that layer has values='none'.")
        if self.loop.times > 1 and not self.looped:
            raise ValueError("A loop needs a block between those before it and those after it.")
        for mixer in self.mixers:
            needed = MIXERS[mixer].options if self.uses_built_in("mixer", mixer) else ()
            if missing := [key for key in needed if not getattr(self, key)]:
                raise ValueError(f"The mixer {mixer} needs {' and '.join(missing)}.")

    @property
    def head_dim(self) -> int:
        return self.head_size or self.d_model // self.heads

    @property
    def d_ff(self) -> int:
        """The widest feed-forward; 0 in an attention-only model."""
        return max((layer.d_ff for layer in self.layers), default=0)

    @property
    def mixers(self) -> tuple[str, ...]:
        """The names of the mixers, each once, in order of first use."""
        return tuple(dict.fromkeys(layer.mixer for layer in self.layers))

    @property
    def sublayers(self) -> int:
        """The number of mixers and feed-forwards."""
        return sum(1 if layer.ffn == "none" else 2 for layer in self.layers)

    @property
    def wrappers(self) -> dict[str, str]:
        """The name of the wrapper at each site that has one."""
        names = {site: getattr(self, site) for site in WRAPPER_SITES}
        return {site: name for site, name in names.items() if name != "none"}

    @property
    def looped(self) -> range:
        """The blocks that run `loop.times` times."""
        return range(self.loop.before, len(self.layers) - self.loop.after)

    @property
    def order(self) -> list[int]:
        """The blocks in the order in which they run, with a loop's repeats."""
        looped = self.looped
        before, after = range(looped.start), range(looped.stop, len(self.layers))
        return [*before, *list(looped) * self.loop.times, *after]

    @property
    def depth(self) -> int:
        """The number of blocks that a token passes through."""
        return len(self.layers) + (self.loop.times - 1) * len(self.looped)

    @property
    def unrolled(self) -> Self:
        """The model as its stream sees it, with a layer for each run of a block."""
        if self.loop.times == 1:
            return self
        return replace(self, layers=tuple(self.layers[at] for at in self.order), loop=LoopSpec())

    @property
    def width_multiple(self) -> float:
        """The width over the base shape's, which the logits are divided by."""
        return self.d_model / self.base.d_model if self.base else 1.0

    @property
    def depth_multiple(self) -> float:
        """The depth over the base shape's, which every sublayer's output is divided by."""
        return self.depth / self.base.layers if self.base else 1.0

    @property
    def embedding_scale(self) -> float:
        """What `scale_embedding` multiplies by. Under muP it must not grow with the width."""
        return math.sqrt(self.base.d_model if self.base else self.d_model)

    def at_base_width(self) -> Self:
        """The same layers, as wide as those of the base shape."""
        if not (base := self.base):
            return self
        layers = tuple(
            replace(layer, d_ff=layer.d_ff and max(1, round(layer.d_ff * base.d_ff / self.d_ff)))
            for layer in self.layers
        )
        widths: dict[str, Any] = {
            key: getattr(base, key) for key in ("d_model", "heads", "kv_heads")
        }
        return replace(self, base=None, layers=layers, **widths)

    @property
    def has_experts(self) -> bool:
        """Whether its feed-forward is the built-in mixture of experts."""
        return self.uses_built_in("ffn", "moe")

    def uses_built_in(self, axis: Axis, name: str) -> bool:
        """Whether it uses satlab's own part of that name, and no plug-in in its place."""
        owners = (self,) if axis in ("residual", "stream") else self.layers
        is_used = any(getattr(owner, axis) == name for owner in owners)
        return is_used and name in BUILT_IN[axis] and not self.plugin(axis, name)

    def plugin(self, axis: Axis, name: str) -> PluginSpec | None:
        """The plug-in of that name, which wins over a built-in part, or else None."""
        for plugin in self.plugins:
            if plugin.name == name and plugin.axis in (None, axis):
                return plugin
        if name in BUILT_IN[axis]:
            return None
        raise ValueError(f"{axis}={name} is neither a plug-in nor in {', '.join(BUILT_IN[axis])}.")

    def plugin_instances(self) -> list[tuple[PluginSpec, int]]:
        """Each instance of a plug-in that the model builds, with its layer."""
        named: list[tuple[Axis, str, int]] = [("stream", self.stream, 0)]
        for index, layer in enumerate(self.layers):
            named += [("mixer", layer.mixer, index), ("ffn", layer.ffn, index)]
            named += [("values", layer.values, index)]
            named += [("residual", self.residual, index)] * (1 if layer.ffn == "none" else 2)
            named += [("wrapper", name, index) for name in self.wrappers.values()]
        return [(own, index) for axis, name, index in named if (own := self.plugin(axis, name))]

    def to_dict(self) -> dict[str, Any]:
        return dict(_without_defaults(self))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "layers": tuple(LayerSpec(**layer) for layer in stored["layers"]),
            **{key: section(**stored.get(key, {})) for key, section in SECTIONS.items()},
            "loop": LoopSpec(**stored.get("loop", {})),
            "plugins": tuple(PluginSpec(**plugin) for plugin in stored.get("plugins", ())),
        }
        if whole := stored.get("whole"):
            lists = {key: tuple(own) for key, own in whole.items() if isinstance(own, list)}
            nested["whole"] = WholeSpec(**whole | lists)
        if base := stored.get("base"):
            nested["base"] = BaseShape(**base)
        if stretch := stored.get("rope_stretch"):
            nested["rope_stretch"] = RopeStretch(**stretch)
        return cls(**stored | nested)


def _without_defaults(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_without_defaults(item) for item in value]
    if is_dataclass(value):
        return {
            key.name: _without_defaults(getattr(value, key.name))
            for key in fields(value)
            if getattr(value, key.name) != key.default and key.metadata.get("stored", True)
        }
    return value
