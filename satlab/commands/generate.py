"""`satlab generate`"""

import argparse
import sys
from itertools import chain, islice

from pydantic import Field, PositiveInt

from satlab.commands.model_options import ModelOptions, plan_pretrained, read_model_options
from satlab.errors import SatlabError
from satlab.runs.folder import open_run

HELP = """\
keys:
  run=DIR              a run folder
  pretrained=NAME      or a Llama or Qwen3 checkpoint
  prompt=TEXT          to continue; without one, it begins a document
  max_tokens=256       it also stops at the end of a document
  temperature=1        0 takes the likeliest token
  top_k=N  top_p=1     draw from the N likeliest tokens, or the fewest that hold that share
  seed=0
  trust_plugins=true   run plug-ins that no command of yours has named

example:
  satlab generate run=runs/demo/vanilla-seed0-HASH prompt="def main(" temperature=0.8
"""


class Options(ModelOptions):
    prompt: str = ""
    max_tokens: PositiveInt = 256
    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    top_k: PositiveInt | None = None
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int = Field(0, ge=0, lt=2**63)


def run(arguments: argparse.Namespace) -> int:
    options, overrides = read_model_options(arguments.overrides, Options)
    if bool(options.run) == bool(options.pretrained):
        raise SatlabError("Give either run=DIR or pretrained=NAME.")
    folder = open_run(options.run) if options.run else None

    import torch  # which --help should not wait for

    from satlab.data.tokenizers.stream import TextStream
    from satlab.evaluation.decoding import Sampler, continue_text
    from satlab.evaluation.loaded_model import LoadedModel

    if folder:
        loaded = LoadedModel.of_run(folder, options.trust_plugins)
    else:
        loaded = LoadedModel.of_pretrained(plan_pretrained(overrides))
    prompt = loaded.prompt(options.prompt)
    if len(prompt) > loaded.seq_len:
        print(
            f"Note: the model sees only the last {loaded.seq_len:,} of the prompt's "
            f"{len(prompt):,} tokens.",
            file=sys.stderr,
        )
    draws = torch.Generator().manual_seed(options.seed)
    sampler = Sampler(options.temperature, options.top_k, options.top_p, draws)
    stream = TextStream(loaded.tokenizer, prompt)
    tokens = islice(continue_text(loaded, prompt, sampler), options.max_tokens)
    first = list(islice(tokens, 1))  # so that any note on decoding comes before the text
    print(options.prompt, end="", flush=True)
    for token in chain(first, tokens):
        print(stream.add(token), end="", flush=True)
    print(stream.flush())
    return 0
