"""The tokens with which a pretrained model begins and ends a text."""

from satlab.data.tokenizers.obtain import load_from_transformers
from satlab.interop.source import Source
from satlab.runs.record import SpecialTokens
from satlab.spec.config import RunConfig


def read_special_tokens(config: RunConfig) -> SpecialTokens:
    source = Source.parse(str(config.pretrained))
    start = load_from_transformers(source.path, source.revision).bos_token_id
    return SpecialTokens(start=start, ends=source.end_tokens())
