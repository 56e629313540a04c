"""Sequence mixers, by the name that a layer's spec gives."""

from satlab.model.mixers.base import Mixer
from satlab.model.part import built_in_classes
from satlab.spec.built_in import MIXERS as ENTRIES

MIXERS = built_in_classes(Mixer)
for name, mixer in MIXERS.items():
    mixer.has_separate_inputs = ENTRIES[name].has_separate_inputs
