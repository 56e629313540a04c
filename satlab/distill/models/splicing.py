"""Where students go in a translator, and what they should give there."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from satlab.distill.models.translator import Translator
from satlab.distill.spec.students import Students

WITHIN_LAYER = {"alr": ".own.heads", "aslr": ".own.heads", "alrr": ".own", "elr": ""}


class TeacherTarget(NamedTuple):
    answer: Callable[[Any], Tensor]  # calls a student on what the teacher's module was given
    target: Tensor  # [batch, time, width]
    real: Tensor  # [batch, time]


def module_name(shape: Students, layer: int) -> str:
    if shape.site == "cross":
        return f"decoder.{layer}.cross.heads"
    return f"{shape.site}.{layer}{WITHIN_LAYER[shape.method]}"


def replaced_modules(teacher: Translator, shape: Students) -> nn.ModuleDict:
    return nn.ModuleDict(
        {str(n): teacher.get_submodule(module_name(shape, n)) for n in shape.layers}
    )


def splice(
    model: Translator, shape: Students, students: nn.ModuleDict | Mapping[str, nn.Module]
) -> None:
    for layer in shape.layers:
        model.set_submodule(module_name(shape, layer), students[str(layer)])
    model.sees_future |= shape.sees_future


@torch.no_grad()
def translation_targets(
    teacher: Translator, shape: Students, source: Tensor, target: Tensor
) -> dict[str, TeacherTarget]:
    targets = {}

    def keep(layer: str, _module: nn.Module, inputs: Any, output: Tensor) -> None:
        targets[layer] = TeacherTarget(lambda student: student(*inputs), output, inputs[1].real)

    with ExitStack() as hooks:
        for layer, module in replaced_modules(teacher, shape).items():
            hooks.enter_context(module.register_forward_hook(partial(keep, layer)))
        if shape.site == "encoder":
            teacher.encode(source)
        else:
            teacher(source, target)
    return targets
