"""satlab's parameters under Llama's and Qwen3's names, and reading them from a checkpoint."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from satlab.data.sources.opening import open_stored
from satlab.errors import SatlabError
from satlab.interop.source import Source
from satlab.model import ModelSpec, Transformer
from satlab.spec.config import RunConfig

HEAD = "lm_head.weight"
PARTS = {
    "embedding": "embed_tokens.weight",
    "blocks": "layers",
    "mixer_norm": "input_layernorm",
    "mixer": "self_attn",
    "out": "o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn": "mlp",
    **{part: f"{part}_proj" for part in ("q", "k", "v", "gate", "up", "down")},
}
GATE = r"blocks\.\d+\.mixer\.values\.gate\."


def their_name(name: str) -> str:
    if name == "own_head":
        return HEAD
    return ".".join(["model", *(PARTS.get(part, part) for part in name.split("."))])


def import_model(config: RunConfig, spec: ModelSpec) -> Transformer:
    model = Transformer(spec, config.seed)
    with torch.no_grad():
        for name, weight in imported_weights(config, spec):
            model.get_parameter(name).copy_(weight)
    return model.eval()


def imported_weights(config: RunConfig, spec: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight under satlab's name. New gates start shut, so the function is kept."""
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in Transformer(spec).named_parameters()}
    source = _unchanged_source(config)
    with ExitStack() as stack:
        files: dict[str, Any] = {}
        for path in source.weight_files():
            open_stored(path).close()  # which refuses a Git LFS pointer as what it is
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise SatlabError(f"{path} is damaged ({error}). Fetch it again.") from None
            files |= dict.fromkeys(file.keys(), file)
        wanted = {their_name(n): shape for n, shape in shapes.items() if not re.match(GATE, n)}
        # Of two tied weights, safetensors keeps the one whose name comes first.
        embedding = their_name("embedding")
        stored_as = {name: name for name in wanted}
        if spec.tied_head and embedding not in files and HEAD in files:
            stored_as[embedding] = HEAD
        _check(source, files, {stored_as[name]: shape for name, shape in wanted.items()})
        for name, shape in shapes.items():
            if theirs := stored_as.get(their_name(name)):
                yield name, files[theirs].get_tensor(theirs)
            elif ".hidden." not in name:  # a gate's hidden layer keeps its random start
                yield name, torch.zeros(shape)


def check_pretrained(config: RunConfig, spec: ModelSpec) -> None:
    """Raise any error that loading the checkpoint would, before a run is created."""
    next(imported_weights(config, spec))


def _unchanged_source(config: RunConfig) -> Source:
    assert config.pretrained and config.imported
    source = Source.parse(config.pretrained)
    if source.weights_sha256() != config.imported.sha256:
        raise SatlabError(
            f"The weights of {source} are no longer those that this config was made with. Restore "
            f"them, or give pretrained={source} again to start a new run from the present ones."
        )
    return source


def _check(source: Source, files: dict[str, Any], wanted: dict[str, torch.Size]) -> None:
    extra = {name for name in files.keys() - wanted.keys() if "rotary_emb.inv_freq" not in name}
    if missing := sorted(wanted.keys() - files.keys()):
        raise SatlabError(f"{source} lacks the weight {missing[0]}, which its config calls for.")
    if HEAD in extra:
        pair = (files[name].get_tensor(name) for name in (HEAD, their_name("embedding")))
        if not torch.equal(*pair):
            raise SatlabError(
                f"{source} sets tie_word_embeddings, but its {HEAD} is not its embedding. "
                "Correct its config.json."
            )
    if others := sorted(extra - {HEAD}):
        raise source.refusal([f"the weight {others[0]}"])
    for name, shape in wanted.items():
        stored = files[name].get_slice(name)
        if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise source.refusal([f"weights quantised to {stored.get_dtype()}"])
        if stored.get_shape() != list(shape):
            raise SatlabError(
                f"{name} of {source} has the shape {stored.get_shape()}, and its config calls "
                f"for {list(shape)}."
            )
