"""Causal students in a language model. Each gives the input of an attention layer's W_o."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from satlab.data.batches import Batch
from satlab.distill.models.splicing import TeacherTarget
from satlab.distill.spec.students import Students
from satlab.evaluation.loss import batch_hidden_states
from satlab.model import Transformer
from satlab.model.context import Context, LayerCache
from satlab.model.holdings import unchanged
from satlab.model.mixers.base import Mixer


class StudentMixer(Mixer):
    """Beyond its slots, the student starts afresh, as it does at the start of a document."""

    has_separate_inputs = True

    def __init__(self, teacher: Any, student: nn.Module, slots: int, is_read: bool) -> None:
        super().__init__(teacher.spec, teacher.index)
        self.student, self.slots, self.out = student, slots, teacher.out
        self.v = teacher.v if is_read else None

    def spans(self) -> tuple[int, ...]:
        return (self.slots,)

    def mix(self, x: Tensor, context: Context) -> Tensor:
        return self.out(_answer(self.student, x, context, self.slots))

    def forward(
        self, x: Tensor, context: Context, v_first: Tensor | None, cache: LayerCache | None
    ) -> tuple[Tensor, Tensor | None]:
        for_values = context.key_value_inputs[1] if context.key_value_inputs else x
        values = self.v(for_values).unflatten(-1, (-1, self.spec.head_dim)) if self.v else None
        return super().forward(x, context, v_first, cache)[0], values


def _answer(student: Any, x: Tensor, context: Context, slots: int) -> Tensor:
    pieces = zip(x.split(slots, dim=1), context.first.split(slots, dim=1), strict=True)
    return torch.cat(
        [
            student.within_documents(rows, (first - number * slots).clamp(min=0))
            for number, (rows, first) in enumerate(pieces)
        ],
        dim=1,
    )


@contextmanager
def spliced(
    model: Transformer, shape: Students, students: nn.ModuleDict, layers: Sequence[int]
) -> Iterator[None]:
    originals = {layer: model.get_submodule(f"blocks.{layer}.mixer") for layer in layers}
    try:
        for layer, mixer in originals.items():
            block, student = model.blocks[layer], students[str(layer)]
            block.mixer = StudentMixer(mixer, student, shape.slots, bool(block.offers_values))
        yield
    finally:
        for layer, mixer in originals.items():
            model.blocks[layer].mixer = mixer


@torch.no_grad()
def language_targets(
    teacher: Transformer, shape: Students, batch: Batch
) -> dict[str, TeacherTarget]:
    given: dict[int, Any] = {}
    targets = {}

    def keep_inputs(layer: int, _module: nn.Module, inputs: Any) -> None:
        given[layer] = inputs

    def keep_target(layer: int, _module: nn.Module, inputs: Any) -> None:
        (x, context, *_), (heads,) = given[layer], inputs
        answer = partial(_answer, x=x, context=context, slots=shape.slots)
        targets[str(layer)] = TeacherTarget(
            answer, heads, x.new_ones(x.shape[:2], dtype=torch.bool)
        )

    with unchanged(teacher), ExitStack() as hooks:
        for layer in shape.layers:
            for name, keep in (("mixer", keep_inputs), ("mixer.out", keep_target)):
                module = teacher.get_submodule(f"blocks.{layer}.{name}")
                hooks.enter_context(module.register_forward_pre_hook(partial(keep, layer)))
        batch_hidden_states(teacher, batch)
    return targets
