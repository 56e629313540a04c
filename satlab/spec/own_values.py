"""Mark the plug-ins that set their own initial values for satlab's `Linear` or `RMSNorm`.

The mark is part of the hash, since satlab then keeps those values and does not draw its own.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from satlab.spec.model import Axis, ModelSpec, PluginSpec
from satlab.spec.narrowing import copies
from satlab.spec.plugins import blamed_on, load_class


@lru_cache(maxsize=256)
def with_own_values(spec: ModelSpec) -> ModelSpec:
    marked = (
        replace(plugin, sets_own_values=_sets_own_values(plugin, spec)) for plugin in spec.plugins
    )
    return replace(spec, plugins=tuple(marked))


def _sets_own_values(plugin: PluginSpec, spec: ModelSpec) -> bool:
    def in_any(copy: ModelSpec, layers: list[int]) -> bool:
        part = load_class(plugin)
        found = [part.sets_own_values(copy, index, **plugin.options) for index in layers]
        return any(found)

    if not (layers := list(_layers(plugin, spec))):
        return False
    narrow, wide = copies(spec)
    with suppress(Exception):  # The real width decides whether the fault is the plug-in's.
        if in_any(narrow, layers):
            return True
        layers = [layers[0], layers[-1]]  # since every layer at the real width would take long
    with blamed_on(plugin, "could not be built"):
        return in_any(wide, layers)


def _layers(plugin: PluginSpec, spec: ModelSpec) -> Iterator[int]:
    """The layer of each instance. A plug-in that counts its instances sees a whole model's."""
    if spec.plugin("stream", spec.stream) is plugin:
        yield 0
    for index, layer in enumerate(spec.layers):
        parts: list[tuple[Axis, str]] = [
            ("mixer", layer.mixer),
            ("ffn", layer.ffn),
            ("values", layer.values),
        ]
        parts += [("residual", spec.residual)] * (1 if layer.ffn == "none" else 2)
        yield from (index for part in parts if spec.plugin(*part) is plugin)
