"""What a block expects of a mixer."""

from typing import ClassVar

from torch import Tensor

from satlab.model.context import Context, LayerCache, extend, make_context
from satlab.model.part import Part, build
from satlab.model.values import VALUE_ACCESS
from satlab.spec.model import ModelSpec


class Mixer(Part):
    """Override `mix`; or `forward`, for a cache of its own or for values."""

    axis = "mixer"
    has_values: ClassVar[bool] = False  # if so, `forward` applies `self.values` and returns its own
    has_separate_inputs: ClassVar[bool] = False  # if so, it reads `context.key_value_inputs`

    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__(spec, index)
        if self.has_values:
            self.values = build(VALUE_ACCESS, spec.layers[index].values, spec, index, "values")

    def mix(self, x: Tensor, context: Context) -> Tensor:
        """The output for whole sequences, [batch, time, d_model]."""
        raise NotImplementedError("a mixer needs a `mix` method")

    def forward(
        self, x: Tensor, context: Context, v_first: Tensor | None, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output and this layer's own values, before any mixing."""
        whole = self.mix(extend(cache, "inputs", x), context._replace(start=0))
        return whole[:, context.start :], None

    def _own_parameters(self) -> list[Tensor]:
        counted_apart = set(self.values.parameters()) if self.has_values else set()
        return [parameter for parameter in self.parameters() if parameter not in counted_apart]

    def _sample_output(self, x: Tensor) -> Tensor:
        return self(x, make_context(self.spec, x, 0, None), None, None)[0]
