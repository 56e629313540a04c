"""Forward, backward, the optimiser and the cache, with every tensor on the right device."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters
from torch.nn.attention import sdpa_kernel

from benchmarks.rehearsal.fake_gpu import GPU, FakeGpu, aten, tensors_in
from benchmarks.rehearsal.fake_training import FakeTraining
from satlab.errors import counted
from satlab.model import Cache, Transformer
from satlab.model.loss import token_losses
from satlab.model.softmax import WITHOUT_CUDNN
from satlab.spec.execution import Execution, planned_on_gpu
from satlab.spec.plan import RunPlan


def rehearse_passes(plan: RunPlan) -> str:
    """With the fast kernels and without them. Then compiled, where a block must be one graph."""
    fast = frozenset(plan.model.mixers)
    has_plugin = any(plan.model.plugin("mixer", name) for name in fast)
    with (
        FakeGpu() as gpu,
        patch.object(torch, "compile", partial(torch.compile, backend="eager")),
        sdpa_kernel(WITHOUT_CUDNN) if has_plugin else nullcontext(),  # as in training
    ):
        with gpu.observed(_forbid_draws_on_gpu), GPU:  # as Lightning builds a model
            Transformer(plan.model)
        for mixers in (frozenset(), fast):
            training = FakeTraining(plan, Execution(True, False, mixers), micro=2)
            # A plug-in is free to form a mask of its own.
            with gpu.observed(partial(_check_attention, has_plugin or not mixers)):
                training.forward_and_backward()
            training.update()
        with gpu.observed(_forbid_waits):  # Only a first step may copy its constants over.
            training.forward_and_backward()
            training.update()
        with gpu.observed(_forbid_cudnn):
            _decode(training)

        torch.compiler.reset()
        counters.clear()
        FakeTraining(plan, replace(planned_on_gpu(plan), compiled=True), 2).forward_and_backward()
    if breaks := list(counters["graph_break"]):
        raise RuntimeError(f"A block is cut into several graphs: {breaks[0]}")
    graphs = counters["stats"]["unique_graphs"] - 2  # the final norm and the loss have one each
    kinds = _kinds_of_block(training.model)
    if not 0 < graphs <= kinds:
        raise RuntimeError(f"{kinds} kinds of block were compiled into {graphs} graphs.")
    return f"{counted(graphs, 'graph')} for {len(plan.model.layers)} blocks"


def _kinds_of_block(model: Transformer) -> int:
    spec = model.spec
    sources = (model.value_sources.get(index) for index in range(len(spec.layers)))
    counts = [len(source) if isinstance(source, Sequence) else None for source in sources]
    offers = [block.offers_values for block in model.blocks]
    is_first = [index == 0 for index in range(len(spec.layers))]
    kinds = len(set(zip(spec.layers, counts, offers, is_first, strict=True)))
    if spec.stream == "plain":
        return kinds
    # A block then has two graphs, and the stream has two for each sublayer and one for the end.
    return 2 * kinds + 2 * spec.sublayers + 1


@torch.no_grad()
def _decode(training: FakeTraining) -> None:
    model, cache = training.model.eval(), Cache()
    with training.autocast():
        for length in (77, 1):
            tokens, seen = training.tokens[:, :length], cache.length + length
            documents = None if training.documents is None else training.documents[:, :seen]
            hidden = model.hidden_states(tokens, documents=documents, cache=cache)
            token_losses(hidden, model.head, tokens)


def _forbid_draws_on_gpu(op: Any, _args: Any, _kwargs: Any, result: Any) -> None:
    if torch.Tag.nondeterministic_seeded in op.tags and tensors_in(result)[0].is_cuda:
        raise RuntimeError(f"{op} draws initial values on the GPU, which the seed does not reach.")


def _forbid_waits(op: Any, args: Any, kwargs: Any, result: Any) -> None:
    """A fake tensor has no values, so a read of one fails by itself."""
    is_copy = op in (aten._to_copy.default, aten.copy_.default) and not kwargs.get("non_blocking")
    if is_copy and len({tensor.device for tensor in tensors_in((args, result))}) > 1:
        raise RuntimeError(f"{op} makes the host wait, since it copies between it and the GPU.")


def _check_attention(may_mask: bool, op: Any, args: Any, *_: Any) -> None:
    if "scaled_dot_product" in str(op) and "backward" not in str(op) and args[3] is not None:
        if not may_mask:
            raise RuntimeError("Training forms a dense attention mask.")
        _forbid_cudnn(op)


def _forbid_cudnn(op: Any, *_: Any) -> None:
    if "cudnn" in str(op):
        raise RuntimeError("cuDNN gets attention that is masked, or whose shape changes.")
