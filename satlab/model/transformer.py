"""The one transformer and its one block. An architecture is a `ModelSpec`, not a subclass."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from satlab.model.context import Cache, Context, LayerCache, make_context
from satlab.model.feed_forward import FEED_FORWARDS
from satlab.model.init import Initialised, Normal, global_seed, initialise
from satlab.model.kernels import NO_KERNELS, Kernels
from satlab.model.layers import RMSNorm
from satlab.model.mixers import MIXERS
from satlab.model.part import build
from satlab.model.residuals import RESIDUALS
from satlab.model.values import FirstValueShares
from satlab.spec.model import ModelSpec


class Block(nn.Module):
    """x = residual(x, mixer(N(x))), and the same with the feed-forward if there is one."""

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        layer = spec.layers[index]

        def sandwich() -> nn.Module:
            return RMSNorm(spec, spec.d_model) if spec.sandwich_norm else nn.Identity()

        self.mixer_norm = RMSNorm(spec, spec.d_model)
        self.mixer = build(MIXERS, layer.mixer, spec, index, "mixer")
        self.mixer_post_norm = sandwich()
        self.mixer_residual = build(RESIDUALS, spec.residual, spec, index, "mixer_residual")
        # Any other block would have a gradient of zeros made and added for values that none reads.
        self.offers_values = index == 0 and any(one.values != "none" for one in spec.layers)
        self.has_ffn = layer.ffn != "none"
        if self.has_ffn:
            self.ffn_norm = RMSNorm(spec, spec.d_model)
            self.ffn = build(FEED_FORWARDS, layer.ffn, spec, index, "ffn")
            self.ffn_post_norm = sandwich()
            self.ffn_residual = build(RESIDUALS, spec.residual, spec, index, "ffn_residual")

    def forward(
        self, x: Tensor, context: Context, v_first: Tensor | None, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor | None]:
        mixed, v = self.mixer(self.mixer_norm(x), context, v_first, cache)
        x = self.mixer_residual(x, self.mixer_post_norm(mixed))
        if self.has_ffn:
            x = self.ffn_residual(x, self.ffn_post_norm(self.ffn(self.ffn_norm(x))))
        return x, v if self.offers_values else None


class Transformer(Initialised):
    """A decoder. Unless it was imported, its embedding matrix is also its output head."""

    def __init__(self, spec: ModelSpec, seed: int = 0) -> None:
        super().__init__()
        self.spec = spec
        self.kernels: dict[str, Kernels] = {}  # by mixer; training fills in those it has checked
        shape, init = (spec.vocab_size, spec.d_model), Normal(spec.init_std)
        self.embedding = self.declare("embedding", *shape, init=init)
        self.own_head = None if spec.tied_head else self.declare("own_head", *shape, init=init)
        with global_seed(seed):
            self.blocks = nn.ModuleList(Block(spec, index) for index in range(len(spec.layers)))
        self.norm = RMSNorm(spec, spec.d_model)
        static = sum(layer.values == "static" for layer in spec.layers)
        self.first_value_shares = FirstValueShares(static, len(spec.layers)) if static else None
        initialise(self, seed)

    @property
    def head(self) -> Tensor:
        """The output matrix, [vocab, d_model]."""
        return self.embedding if self.own_head is None else self.own_head

    def forward(
        self, tokens: Tensor, *, documents: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        """Logits, [batch, time, vocab], for `tokens`, [batch, time].

        `documents` has an id for each token, cached ones included. A run of equal ids is a
        document, and no mixer reads across its start.
        """
        return F.linear(self.hidden_states(tokens, documents=documents, cache=cache), self.head)

    def hidden_states(
        self, tokens: Tensor, *, documents: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        """The input of the output head, [batch, time, d_model]."""
        x = F.embedding(tokens, self.embedding)
        if self.spec.scale_embedding:
            x = x * math.sqrt(self.spec.d_model)
        context = make_context(self.spec, x, cache.length if cache else 0, documents)
        shares = iter(self.first_value_shares() if self.first_value_shares else ())
        # Evaluation keeps to plain torch, so that no reported loss rests on a fast kernel.
        kernels = self.kernels if self.training and cache is None else {}
        v_first = None
        for index, (layer, block) in enumerate(zip(self.spec.layers, self.blocks, strict=True)):
            offered = None if layer.values == "none" else v_first
            if layer.values == "static":
                offered = next(shares) * v_first
            context = context._replace(kernels=kernels.get(layer.mixer, NO_KERNELS))
            x, v = block(x, context, offered, cache.layers[index] if cache else None)
            if index == 0:
                v_first = v
            if layer.values != "none" and v_first is None:
                raise ValueError(f"{self.spec.layers[0].mixer} gave no values for layer {index}.")
        if cache:
            cache.length += tokens.shape[1]
        return self.norm(x)
