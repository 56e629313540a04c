"""Streams across layers, by the name that a model's spec gives."""

from satlab.model.streams.attnres import AttentionResiduals
from satlab.model.streams.base import Stream
from satlab.model.streams.denseformer import DenseFormer
from satlab.model.streams.hyper import HyperConnections
from satlab.model.streams.mhc import ManifoldHyperConnections
from satlab.model.streams.muddformer import MuddFormer

STREAMS: dict[str, type[Stream]] = {
    "plain": Stream,
    "denseformer": DenseFormer,
    "hyper": HyperConnections,
    "mhc": ManifoldHyperConnections,
    "muddformer": MuddFormer,
    "attnres": AttentionResiduals,
}
