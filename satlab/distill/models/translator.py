"""The teacher: a pre-norm encoder-decoder with sinusoidal positions.

    U = LN(X);  C = the heads' outputs, side by side;  Y = X + C W_o;  Z = Y + FFN(LN(Y))

The modules from U to C, from X to Y and from X to Z are called alike, so a student can stand in
for any of them.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from satlab.distill.pairs.words import PAD, START
from satlab.distill.spec.config import Site, Teacher
from satlab.model.context import Cache, LayerCache, extend
from satlab.model.init import Initialised, Normal, initialise
from satlab.model.loss import LossSums, summed_loss


class Stream(NamedTuple):
    """What the layers of one pass share."""

    real: Tensor  # [batch, time]: false for padding, which comes last
    start: int = 0  # cached positions before this pass's
    source: Tensor | None = None  # for the decoder: the encoder's output, and its `real`
    source_real: Tensor | None = None


class Dense(Initialised):
    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        init = Normal(gain * math.sqrt(2 / (inputs + outputs)))
        self.weight = self.declare("weight", inputs, outputs, init=init)
        self.bias = self.declare("bias", outputs, init=0.0)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


class LayerNorm(Initialised):
    eps = 1e-5

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = self.declare("gain", width, init=1.0)
        self.bias = self.declare("bias", width, init=0.0)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.gain.shape, self.gain, self.bias, self.eps)


class Heads(nn.Module):
    """Computes C, the heads' outputs, from the normalised input U."""

    def __init__(self, shape: Teacher, site: Site) -> None:
        super().__init__()
        self.site, self.count = site, shape.heads
        self.q, self.k, self.v = (Dense(shape.d_model, shape.d_model, 0.5**0.5) for _ in range(3))

    def forward(self, u: Tensor, stream: Stream, cache: LayerCache | None) -> Tensor:
        if self.site != "cross":
            k, v = extend(cache, "k", self.k(u)), extend(cache, "v", self.v(u))
        elif cache:
            k, v = cache["k"], cache["v"]
        else:
            k, v = (
                extend(cache, "k", self.k(stream.source)),
                extend(cache, "v", self.v(stream.source)),
            )
        q, k, v = (x.unflatten(-1, (self.count, -1)).transpose(1, 2) for x in (self.q(u), k, v))
        keys = {"encoder": stream.real, "cross": stream.source_real}.get(self.site)
        if keys is None:
            visible = u.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(stream.start)
        else:
            visible = keys[:, None, None]
        # For keys as few as a sentence's, this is quicker on a CPU than torch's fused kernel.
        scores = q * q.shape[-1] ** -0.5 @ k.mT + visible.to(q.dtype).log()
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


class Attend(nn.Module):
    """Computes Y = X + C W_o, the attention sublayer with its residual."""

    def __init__(self, shape: Teacher, site: Site) -> None:
        super().__init__()
        self.norm, self.heads = LayerNorm(shape.d_model), Heads(shape, site)
        self.out = Dense(shape.d_model, shape.d_model, _branch_gain(shape))
        self.drop = nn.Dropout(shape.dropout)

    def forward(self, x: Tensor, stream: Stream, cache: LayerCache | None) -> Tensor:
        return x + self.drop(self.out(self.heads(self.norm(x), stream, cache)))


class Layer(nn.Module):
    """Computes Z from X: the whole layer, with its feed-forward."""

    def __init__(self, shape: Teacher, site: Site) -> None:
        super().__init__()
        self.own = Attend(shape, site)
        self.cross = Attend(shape, "cross") if site == "decoder" else None
        self.ffn = nn.Sequential(
            LayerNorm(shape.d_model),
            Dense(shape.d_model, shape.d_ff),
            nn.ReLU(),
            Dense(shape.d_ff, shape.d_model, _branch_gain(shape)),
            nn.Dropout(shape.dropout),
        )

    def forward(self, x: Tensor, stream: Stream, cache: LayerCache | None) -> Tensor:
        for name, attend in (("own", self.own), ("cross", self.cross)):
            if attend:
                x = attend(x, stream, None if cache is None else cache.setdefault(name, {}))
        return x + self.ffn(x)


def _branch_gain(shape: Teacher) -> float:
    return (2 * shape.layers) ** -0.5


class Translator(Initialised):
    """The target's embedding is also the output head."""

    def __init__(self, shape: Teacher, source_words: int, target_words: int, seed: int) -> None:
        super().__init__()
        width, init = shape.d_model, Normal(shape.d_model**-0.5)
        self.source_embedding = self.declare("source_embedding", source_words, width, init=init)
        self.target_embedding = self.declare("target_embedding", target_words, width, init=init)
        self.encoder = nn.ModuleList(Layer(shape, "encoder") for _ in range(shape.layers))
        self.decoder = nn.ModuleList(Layer(shape, "decoder") for _ in range(shape.layers))
        self.encoder_norm, self.decoder_norm = LayerNorm(width), LayerNorm(width)
        self.drop = nn.Dropout(shape.dropout)
        self.sees_future = False  # if so, earlier positions change as the target grows
        initialise(self, seed)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The state from which each of `target`'s tokens is predicted."""
        inputs = F.pad(target[:, :-1], (1, 0), value=START).masked_fill(target == PAD, PAD)
        return self.decode(inputs, self.encode(source), source != PAD)

    def encode(self, source: Tensor) -> Tensor:
        x, stream = self._embed(source, self.source_embedding, 0), Stream(source != PAD)
        for layer in self.encoder:
            x = layer(x, stream, None)
        return self.encoder_norm(x)

    def decode(
        self, inputs: Tensor, source: Tensor, source_real: Tensor, cache: Cache | None = None
    ) -> Tensor:
        stream = Stream(inputs != PAD, cache.length if cache else 0, source, source_real)
        x = self._embed(inputs, self.target_embedding, stream.start)
        for index, layer in enumerate(self.decoder):
            x = layer(x, stream, cache.layers[index] if cache else None)
        if cache:
            cache.length += inputs.shape[1]
        return self.decoder_norm(x)

    def logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.target_embedding)

    def losses(self, source: Tensor, target: Tensor, smoothing: float = 0.0) -> LossSums:
        """The losses are summed over tokens. Smoothing adds its share of z[target] - mean(z)."""
        real, head = target != PAD, self.target_embedding
        states, wanted = self(source, target)[real], target[real]
        sums = summed_loss(states, head, wanted)
        margins = states * (F.embedding(wanted, head) - head.mean(0))
        return sums._replace(objective=sums.objective + smoothing * margins.sum())

    def _embed(self, tokens: Tensor, table: Tensor, start: int) -> Tensor:
        width, like = table.shape[1], table.detach()
        speeds = 1e4 ** -(torch.arange(0, width, 2).to(like) / width)
        angles = torch.arange(start, start + tokens.shape[1]).to(like)[:, None] * speeds
        positions = torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(1)
        return self.drop(F.embedding(tokens, table) * math.sqrt(width) + positions)
