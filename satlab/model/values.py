"""Access to earlier layers' values.

x is the layer's normalised input, [batch, time, d_model]. v and v_first are this layer's values
and the first layer's, [batch, time, kv_heads, head_dim].
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from satlab.model.draws import global_seed
from satlab.model.init import Initialised
from satlab.model.layers import Gate, Linear, ScalarGate
from satlab.model.part import Part, built_in_classes
from satlab.model.roles import matrix_parameters
from satlab.spec.costs import Cost
from satlab.spec.model import ModelSpec

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    # With a slope at 0, unlike torch's, so that a gate retrofitted with zero weights can learn.
    "relu": lambda z: torch.where(z < 0, 0, z),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "identity": lambda z: z,
    "softmax": lambda z: z.softmax(-1) * z.shape[-1],
    "softmax_sigmoid": lambda z: z.softmax(-1) * z.shape[-1] * z.sigmoid(),
}


class SharedAccess(Initialised):
    """The parameters of a kind of value access that span layers. A model has one instance."""

    stored_as: ClassVar[str] = "shared_values"  # the start of its parameters' names

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()

    def offer(self, index: int, values: Any) -> Any:
        """What layer `index` gets as `v_first`, given the values that it asked for."""
        return values

    @classmethod
    def count(cls, spec: ModelSpec) -> Cost:
        """Count the parameters. The FLOPs of `offer` are measured with each layer that reads."""
        with torch.device("meta"), global_seed(0):
            shared = cls(spec)
        matrices = sum(parameter.numel() for parameter in matrix_parameters(shared))
        total = sum(parameter.numel() for parameter in shared.parameters())
        return Cost(matrices=matrices, vectors=total - matrices, work=-6 * matrices)


class ValueAccess(Part):
    """The base of value access, which reads no other layer. Override `before` or `after`."""

    axis = "values"
    shared_part: ClassVar[type[SharedAccess] | None] = None

    def source_layers(self) -> int | Sequence[int]:
        """The earlier layer whose values are `v_first`. With a list, `v_first` is a tuple."""
        return 0

    def before(self, x: Tensor, v: Tensor, v_first: Any) -> Tensor:
        return v

    def after(self, x: Tensor, heads: Tensor, v_first: Any) -> Tensor:
        """`heads` is the result of the mixing, [batch, time, heads, head_dim]."""
        return heads

    def _sample_output(self, x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (self.spec.heads, -1))
        v = heads[:, :, : self.spec.kv_heads]
        layers = self.source_layers()
        earlier = v.clone() if isinstance(layers, int) else tuple(v.clone() for _ in layers)
        if self.shared_part:
            earlier = self.shared_part(self.spec).offer(self.index, earlier)
        return self.before(x, v, earlier).sum() + self.after(x, heads, earlier).sum()


class FirstValueShares(SharedAccess, Gate):
    """ResFormer's a = s * softmax(z). The softmax spans layers, so no block can own it."""

    stored_as = "first_value_shares"

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.readers = [at for at, layer in enumerate(spec.layers) if layer.values != "none"]
        self.logits = self.declare("logits", len(self.readers), init=0.0)
        self.scale = self.declare("scale", 1, init=float(len(spec.layers)))

    def forward(self) -> Tensor:
        return self.scale * self.logits.softmax(0)

    def offer(self, index: int, values: Tensor) -> Tensor:
        return self()[self.readers.index(index)] * values


class StaticValues(ValueAccess):
    """ResFormer: a_n * v_first + b_n * v. Its shared part has already applied a_n."""

    shared_part = FirstValueShares

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__(spec, index)
        self.gate = ScalarGate(0.5)

    def before(self, x: Tensor, v: Tensor, v_first: Tensor) -> Tensor:
        return v_first + self.gate() * v


class SelectiveValues(ValueAccess):
    """SATFormer: v + gate(x) * v_first, with one gate per token and key-value head."""

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__(spec, index)
        self.gate = SharedGate(spec) if spec.gate.shared else TokenGate(spec)
        self.enters = spec.gate.enters

    def before(self, x: Tensor, v: Tensor, v_first: Tensor) -> Tensor:
        return v + self.gate(x).unsqueeze(-1) * v_first if self.enters == "values" else v

    def after(self, x: Tensor, heads: Tensor, v_first: Tensor) -> Tensor:
        if self.enters == "values":
            return heads
        gated = self.gate(x).unsqueeze(-1) * v_first
        return heads + gated.repeat_interleave(heads.shape[2] // gated.shape[2], dim=2)


class PooledValues(SelectiveValues):
    """v + the sum of gate_j(x) * v_j, over the first `pool.layers` layers that precede this one."""

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__(spec, index)  # so the first layer's gate starts as SATFormer's does
        self.size = min(index, spec.pool.layers)
        self.pool = nn.ModuleDict(
            {str(j): SelectiveValues(spec, index) for j in range(1, self.size)}
        )

    def source_layers(self) -> Sequence[int]:
        return range(self.size)

    def before(self, x: Tensor, v: Tensor, v_first: Any) -> Tensor:
        v, later = super().before(x, v, v_first[0]), self.pool.values()
        for access, earlier in zip(later, v_first[1:], strict=True):
            v = cast(ValueAccess, access).before(x, v, earlier)
        return v

    def after(self, x: Tensor, heads: Tensor, v_first: Any) -> Tensor:
        heads, later = super().after(x, heads, v_first[0]), self.pool.values()
        for access, earlier in zip(later, v_first[1:], strict=True):
            heads = cast(ValueAccess, access).after(x, heads, earlier)
        return heads


class TokenGate(Gate):
    """activation(W x), or activation(W silu(U x)) with a hidden layer."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        width = spec.gate.hidden
        self.hidden = Linear(spec.d_model, width, spec.init_std) if width else None
        self.proj = Linear(width or spec.d_model, spec.kv_heads, spec.init_std, spec.gate.bias)
        self.activation = spec.gate.activation

    def forward(self, x: Tensor) -> Tensor:
        if self.hidden is not None:
            x = nn.functional.silu(self.hidden(x))
        return ACTIVATIONS[self.activation](self.proj(x))  # [batch, time, kv_heads]


class SharedGate(Gate):
    """One learned gate per head. It reads no token, since pooling them would leak the future."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.activation = spec.gate.activation
        # These three are shut at 0, and a ReLU that one step takes below it never opens again.
        start = 0.5 if self.activation in ("relu", "tanh", "identity") else 0.0
        self.weight = self.declare("weight", spec.kv_heads, init=start)

    def forward(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](self.weight)


VALUE_ACCESS = built_in_classes(ValueAccess)
