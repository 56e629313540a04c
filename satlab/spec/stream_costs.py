"""The cost of each built-in stream, for the whole model.

Its `matrices` are the projections that form its coefficients, which are the parameters that decay.
Mixing one vector into another takes one multiply-add for each unit of width.
"""

import math
from collections.abc import Callable

from satlab.spec.costs import Cost
from satlab.spec.model import ModelSpec


def _mixing(spec: ModelSpec, vectors: int) -> Cost:
    return Cost(work=6 * vectors * spec.d_model)


def _denseformer(spec: ModelSpec) -> Cost:
    blocks = range(1, len(spec.layers) + 1)
    weights = sum(len(spec.denseformer.sources(block)) for block in blocks)
    return Cost(vectors=weights) + _mixing(spec, weights)


def _hyper(spec: ModelSpec) -> Cost:
    n = spec.hyper.streams
    one = Cost(vectors=n * (n + 2)) + _mixing(spec, n * (n + 2))
    if spec.hyper.dynamic:  # The one projection is applied to each of the n streams.
        projection = spec.d_model * (n + 2)
        one += Cost(matrices=projection, vectors=2, work=6 * (n - 1) * projection)
    return one * spec.sublayers


def _mhc(spec: ModelSpec) -> Cost:
    n = spec.mhc.streams
    coefficients = n * (n + 2)
    one = Cost(matrices=n * spec.d_model * coefficients, vectors=coefficients + 3)
    return (one + _mixing(spec, coefficients)) * spec.sublayers


def _muddformer(spec: ModelSpec) -> Cost:
    blocks = len(spec.layers)
    total = Cost(vectors=2 * (blocks - 1) * spec.d_model)  # the norms before keys and values
    if spec.muddformer.extra_norms:
        total += Cost(vectors=(2 * blocks + 1) * spec.d_model)
    for block in range(1, blocks + 1):
        ways, width = spec.muddformer.ways_and_width(block, blocks)
        weights = ways * (block + 1)
        total += Cost(matrices=width * (spec.d_model + weights), vectors=weights)
        total += _mixing(spec, weights)
    return total


def _attnres(spec: ModelSpec) -> Cost:
    """Every source is scored, and then mixed in."""
    readers = range(1, spec.sublayers + 1)
    sources = sum(1 + math.ceil(earlier / spec.attnres.group) for earlier in readers)
    return Cost(vectors=2 * spec.d_model * len(readers)) + _mixing(spec, 2 * sources)


STREAM_COSTS: dict[str, Callable[[ModelSpec], Cost]] = {
    "plain": lambda _: Cost(),
    "denseformer": _denseformer,
    "hyper": _hyper,
    "mhc": _mhc,
    "muddformer": _muddformer,
    "attnres": _attnres,
}
