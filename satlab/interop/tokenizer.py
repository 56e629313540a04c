"""Any of satlab's tokenizers as one of Transformers' that gives the same ids."""

import json
import re

import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from satlab.data.tokenizers.base import Tokenizer
from satlab.data.tokenizers.huggingface import HuggingFaceTokenizer
from satlab.data.tokenizers.ranked import RankedTokenizer


def for_transformers(
    tokenizer: Tokenizer, start_tokens: tuple[int, ...], context: int, start: int | None = None
) -> PreTrainedTokenizerFast:
    """The tokenizer for Transformers. It begins a text with special tokens only if given some."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        definition = tokenizer.definition | ({} if start_tokens else {"post_processor": None})
        backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    else:
        assert isinstance(tokenizer, RankedTokenizer)
        backend = _from_ranks(tokenizer)
    separator = backend.id_to_token(tokenizer.separator)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=None if start is None else backend.id_to_token(start),
        eos_token=separator,
        pad_token=separator,
        model_max_length=context,
        split_special_tokens=True,  # as in training, a special token's spelling stays text
        clean_up_tokenization_spaces=False,
    )


def _from_ranks(tokenizer: RankedTokenizer) -> tokenizers.Tokenizer:
    letters = bytes_to_unicode()
    words = ["".join(letters[byte] for byte in token) for token in tokenizer.tokens]
    vocab = {word: rank for rank, word in enumerate(words)}
    # tiktoken joins whichever two neighbours make the token of the lowest rank.
    cuts = ((word[:at], word[at:]) for word in words for at in range(1, len(word)))
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
    unused = set(range(len(words), tokenizer.vocab_size)) - set(tokenizer.specials.values())
    vocab |= tokenizer.specials | {f"<unused {number}>": number for number in unused}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_for_oniguruma(tokenizer.pattern)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(tokenizer.specials))
    return backend


def _for_oniguruma(pattern: str) -> str:
    """There, {1,3}+ repeats the group instead of being possessive, and $ ends any line."""
    return re.sub(r"(\{\d+,\d+\})\+", r"\1", pattern).replace("$", r"\z")
