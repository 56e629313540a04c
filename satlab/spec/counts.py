"""Exact parameter and FLOP counts of a model, from its spec."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from satlab.spec.built_in import COSTS, nearest_built_in
from satlab.spec.costs import Cost
from satlab.spec.model import Axis, ModelSpec, PluginSpec
from satlab.spec.plugins import blamed_on, load_target


@dataclass(frozen=True)
class Counts:
    embedding: int
    body: Cost
    untied_head: int
    objective: Cost  # its FLOPs count, and its parameters do not, since evaluation drops them

    @property
    def params(self) -> int:
        return self.embedding + self.untied_head + self.params_non_embedding

    @property
    def params_non_embedding(self) -> int:
        return self.body.params

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of the forward and backward pass. The embedding counts once, as the head."""
        return 6 * self.embedding + self.body.flops + self.objective.flops

    @property
    def flops_per_token_causal(self) -> int:
        """The same without the work that the causal mask spares."""
        return self.flops_per_token - self.body.masked_work - self.objective.masked_work


def count(
    spec: ModelSpec, seq_len: int, assume_alike: bool = False, objective: PluginSpec | None = None
) -> Counts:
    """`assume_alike` counts equal layers once, which is quicker but misses a plug-in whose size
    depends on its depth."""
    if assume_alike or not spec.plugins:
        groups = [(spec.layers.index(layer), n) for layer, n in Counter(spec.layers).items()]
    else:
        groups = [(index, 1) for index in range(len(spec.layers))]
    body = Cost(vectors=spec.d_model)  # the final norm
    for index, repeats in groups:
        body += _layer_cost(spec, index, seq_len) * repeats
    if static_layers := sum(layer.values == "static" for layer in spec.layers):
        body += Cost(vectors=static_layers + 1)  # ResFormer's logits and their scale
    embedding = spec.vocab_size * spec.d_model
    added = _plugin_cost(objective, spec, seq_len) if objective else Cost()
    return Counts(embedding, body, 0 if spec.tied_head else embedding, added)


def _layer_cost(spec: ModelSpec, index: int, seq_len: int) -> Cost:
    layer = spec.layers[index]

    def cost(axis: Axis, name: str) -> Cost:
        if plugin := spec.plugin(axis, name):
            return _plugin_cost(plugin, spec, index, seq_len)
        return COSTS[axis][name](spec, layer, seq_len)

    norms = Cost(vectors=spec.d_model * (2 if spec.sandwich_norm else 1))
    sublayers = 1 if layer.ffn == "none" else 2
    return (
        cost("mixer", layer.mixer)
        + cost("ffn", layer.ffn)
        + cost("values", layer.values) * nearest_built_in(spec, layer.mixer).value_readers
        + (cost("residual", spec.residual) + norms) * sublayers
    )


@lru_cache(maxsize=4096)
def _plugin_cost(plugin: PluginSpec, *arguments: object) -> Cost:
    remedy = "If it only fails on the meta device, declare its counts in a `count` method."
    with blamed_on(plugin, "could not be counted", remedy):
        cost = load_target(plugin).count(*arguments, **plugin.options)
        if not isinstance(cost, Cost):
            raise TypeError("`count` must return a satlab.model.Cost")
    return cost
