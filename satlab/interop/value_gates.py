"""SATFormer's gates, retrofitted to Transformers' BERT, GPT-2 and T5.

The first layer's values travel in a keyword argument, and no module keeps them. So a checkpointed
block replays with the values of its own pass, and copies and threads share nothing.

Values are [batch, heads, time, head_dim] here, as Transformers has them.
"""

import copy
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache, PreTrainedModel
from transformers.models.bert.modeling_bert import BertEncoder, BertPreTrainedModel
from transformers.models.gpt2.modeling_gpt2 import GPT2Model, GPT2PreTrainedModel
from transformers.models.t5.modeling_t5 import T5PreTrainedModel, T5Stack

from satlab.errors import SatlabError
from satlab.model.values import ACTIVATIONS

Model = TypeVar("Model", bound=PreTrainedModel)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

FAMILIES = (BertPreTrainedModel, GPT2PreTrainedModel, T5PreTrainedModel)
# Each kind of stack has a list of blocks, and each block a path to its self-attention.
STACKS = {
    BertEncoder: ("layer", "attention.self"),
    GPT2Model: ("h", "attn"),
    T5Stack: ("block", "layer.0.SelfAttention"),
}
KEYWORD = "satlab_first_values"
REFUSAL = "value gates, which only satlab.interop.load_gated_model loads"


def add_value_gates(model: Model) -> Model:
    """Gate the first layer's values into every later self-attention, in place.

    The gates start shut, so the model that is returned still computes the same function.
    """
    _check_family(type(model))
    if any(isinstance(module, ValueGate) for module in model.modules()):
        raise SatlabError("This model already has value gates. Add them only once.")
    stacks = [
        (module, module.get_submodule(blocks), attention_path)
        for module in model.modules()
        for kind, (blocks, attention_path) in STACKS.items()
        if isinstance(module, kind) and len(getattr(module, blocks)) > 1
    ]
    if not stacks:
        raise SatlabError("Value gates need a model of two layers or more.")
    for stack, blocks, attention_path in stacks:
        first_block, *later_blocks = blocks.children()
        stack.register_forward_pre_hook(_begin_pass, with_kwargs=True)
        first_block.register_forward_pre_hook(_begin_recording, with_kwargs=True)
        for block in later_blocks:
            like = next(weight for weight in block.parameters() if weight.is_floating_point())
            zeros = like.new_zeros(model.config.num_attention_heads, model.config.hidden_size)
            block.get_submodule(attention_path).value_gate = ValueGate(zeros)
        for block in blocks.children():
            attention = block.get_submodule(attention_path)
            attention.register_forward_pre_hook(_intercept_values, with_kwargs=True)
    _refuse_plain_loading(model)
    return model


def load_gated_model(model_class: type[Model], path: str | PathLike[str], **options: Any) -> Model:
    """Load what `save_pretrained` wrote of a gated model. `options` go to `from_pretrained`."""
    _check_family(model_class)

    def build(_: type, *args: Any, **kwargs: Any) -> Model:
        return add_value_gates(model_class(*args, **kwargs))

    # The gates must exist before the weights are read, and the result must keep its own class.
    loader: Any = type(model_class.__name__, (model_class,), {"__new__": build})
    options.setdefault("attn_implementation", None)
    model, report = loader.from_pretrained(path, output_loading_info=True, **options)
    if any(".value_gate." in name for name in report["missing_keys"]):
        raise SatlabError(
            f"{path} lacks this model's value gates. To start new ones, load it with "
            "from_pretrained and call add_value_gates."
        )
    return model


def _check_family(model_class: type) -> None:
    if not (isinstance(model_class, type) and issubclass(model_class, FAMILIES)):
        name = getattr(model_class, "__name__", repr(model_class))
        raise SatlabError(
            "Value gates fit Transformers' BERT, GPT-2 and T5 classes, such as GPT2LMHeadModel. "
            f"{name} is not one of them."
        )


def _refuse_plain_loading(model: PreTrainedModel) -> None:
    """`from_pretrained` only warns of weights that it drops, but stops at an unknown attention.

    The key acts only when a config is read from a file. It goes into a copy, since a model without
    gates may share the config.
    """
    shared, own = model.config, copy.deepcopy(model.config)
    own.attn_implementation = REFUSAL
    module: Any
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = own


class ValueGate(nn.Module):
    """v + relu(W x) * v_first, with one gate per token and head."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x: Tensor, v_first: Tensor, v: Tensor) -> Tensor:
        gate = ACTIVATIONS["relu"](nn.functional.linear(x, self.weight))
        return v + gate.transpose(1, 2).unsqueeze(-1) * v_first.to(v.device)


class _FirstValues:
    """The first layer's values in one pass through one stack.

    Reentrant checkpointing runs a block without a graph, and later differentiates it alone. Such
    blocks read a detached copy, whose gradient then joins that of the real values.
    """

    def __init__(self) -> None:
        self.values: Tensor | None = None
        self.detached: Tensor | None = None

    def read(self) -> Tensor:
        assert self.values is not None
        if self.detached is None:
            if torch.is_grad_enabled():
                return self.values
            self.detached = self.values.detach()
            self.send_gradient_to(self.values)
        return self.detached.requires_grad_() if torch.is_grad_enabled() else self.detached

    def send_gradient_to(self, v: Tensor) -> None:
        if self.detached is not None and v.requires_grad:
            v.register_hook(partial(_collect_gradient, self.detached))


def _collect_gradient(detached: Tensor, gradient: Tensor) -> Tensor:
    """The backward pass reaches the first block last, so the later ones have left their share."""
    share, detached.grad = detached.grad, None
    return gradient if share is None else gradient + share


class _Recorder:
    """The first block's link to the `_FirstValues` of its pass."""

    def __init__(self, first: _FirstValues) -> None:
        self.first: _FirstValues | None = first

    def record(self, v: Tensor) -> Tensor:
        if self.first is None:
            return v
        if self.first.values is not None:
            self.first.send_gradient_to(v)  # This is a checkpoint's replay.
        elif torch.is_grad_enabled():
            # A checkpoint's graph holds this link, and Python cannot free a circle through it.
            self.first.values, self.first = v, None
        else:
            self.first.values = self.first.detached = v.detach()
        return v


class _ValueTap:
    """Stands in for the cache, which all three families hand their new values before attending.

    A hook on the projection would miss what an adapter adds to it.
    """

    def __init__(self, cache: Any, change: Callable[[Tensor], Tensor]) -> None:
        self.cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        self.change = change

    def get_seq_length(self, layer: int = 0) -> Any:
        return 0 if self.cache is None else self.cache.get_seq_length(layer)

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        v = self.change(v)
        return (k, v) if self.cache is None else self.cache.update(k, v, *args, **kwargs)


def _begin_pass(stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return args, {**kwargs, KEYWORD: _FirstValues()}


def _begin_recording(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return args, {**kwargs, KEYWORD: _Recorder(_of_this_pass(kwargs))}


def _intercept_values(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    first = _of_this_pass(kwargs)
    if isinstance(first, _Recorder):
        change: Callable[[Tensor], Tensor] = first.record
    else:
        change = partial(attention.value_gate, args[0], first.read())
    # Transformers has had both names for the cache.
    name = "cache" if "cache" in kwargs else "past_key_values"
    others = {key: value for key, value in kwargs.items() if key != KEYWORD}
    return args, {**others, name: _ValueTap(kwargs[name], change)}


def _of_this_pass(kwargs: dict[str, Any]) -> Any:
    if KEYWORD not in kwargs:
        raise SatlabError(
            "A gated layer ran without the first layer's values. Call model(...), and not its "
            "forward method or a single layer. If you did, upgrade Transformers."
        )
    return kwargs[KEYWORD]
