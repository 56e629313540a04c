"""The one block: a mixer, and a feed-forward if the layer has one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from satlab.model.context import Context, LayerCache
from satlab.model.feed_forward import FeedForward
from satlab.model.layers import RMSNorm
from satlab.model.mixers import MIXERS
from satlab.model.part import build, built_in_classes, gather_reports
from satlab.model.reports import Report, take
from satlab.model.residuals import Residual
from satlab.model.streams.base import SeparateInputs, State, Stream, Sublayer
from satlab.model.values import ValueAccess
from satlab.spec.model import ModelSpec

FEED_FORWARDS, RESIDUALS = built_in_classes(FeedForward), built_in_classes(Residual)


class Block(nn.Module):
    """With the plain stream, x = residual(x, mixer(N(x))), and the same with the feed-forward."""

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        layer, self.depth_multiple = spec.layers[index], spec.depth_multiple

        def sandwich() -> nn.Module:
            return RMSNorm(spec, spec.d_model) if spec.sandwich_norm else nn.Identity()

        self.mixer_norm = RMSNorm(spec, spec.d_model)
        self.mixer = build(MIXERS, layer.mixer, spec, index, "mixer")
        self.mixer_post_norm = sandwich()
        self.mixer_residual = build(RESIDUALS, spec.residual, spec, index, "mixer_residual")
        self.has_ffn = layer.ffn != "none"
        if self.has_ffn:
            self.ffn_norm = RMSNorm(spec, spec.d_model)
            self.ffn = build(FEED_FORWARDS, layer.ffn, spec, index, "ffn")
            self.ffn_post_norm = sandwich()
            self.ffn_residual = build(RESIDUALS, spec.residual, spec, index, "ffn_residual")
        # They are made here, since compiled code that read their numbers would fit one layer only.
        number = sum(1 if earlier.ffn == "none" else 2 for earlier in spec.layers[:index])
        self.mixer_sublayer = Sublayer(number, index, not self.has_ffn, self.mixer_residual)
        if self.has_ffn:
            self.ffn_sublayer = Sublayer(number + 1, index, True, self.ffn_residual)
        # Values that no layer reads would have a gradient of zeros made and added for them.
        self.offers_values = False
        self.pending_reports = gather_reports(self)

    @property
    def value_access(self) -> ValueAccess | None:
        return next(
            (module for module in self.mixer.modules() if isinstance(module, ValueAccess)), None
        )

    def forward(
        self, state: State, context: Context, v_first: Any, cache: LayerCache | None, stream: Stream
    ) -> tuple[State, Tensor | None, Sequence[Report]]:
        """Returns the stream's state, this layer's values, and what its parts have reported."""
        try:
            x, kept = stream.read(state, self.mixer_sublayer)
            branch, v = self.run_mixer(x, context, v_first, cache)
            state = stream.write(kept, branch, self.mixer_sublayer)
            if self.has_ffn:
                x, kept = stream.read(state, self.ffn_sublayer)
                state = stream.write(kept, self.run_ffn(x), self.ffn_sublayer)
        finally:  # Activation checkpointing cuts its second pass short with an exception.
            reports = take(self.pending_reports) + take(stream._pending_reports)
        return state, v, reports

    def run_mixer(
        self, x: Tensor | SeparateInputs, context: Context, v_first: Any, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(x, SeparateInputs):
            if not self.mixer.has_separate_inputs:
                raise ValueError(f"{type(self.mixer).__name__} takes one input, and got three.")
            context = context._replace(key_value_inputs=(x.key, x.value))
            x = x.query
        mixed, v = self.mixer(self.mixer_norm(x), context, v_first, cache)
        return self._branch(self.mixer_post_norm(mixed)), v if self.offers_values else None

    def run_ffn(self, x: Any) -> Tensor:
        return self._branch(self.ffn_post_norm(self.ffn(self.ffn_norm(x))))

    def _branch(self, output: Tensor) -> Tensor:
        return output / self.depth_multiple if self.depth_multiple != 1 else output
