"""Streams across layers, by the name that a model's spec gives."""

from satlab.model.part import built_in_classes
from satlab.model.streams.base import Stream

STREAMS = built_in_classes(Stream)
