"""What a value on any of the four axes is: a class that is built, counted and audited alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from satlab.model.init import Initialised, global_seed, named_seed
from satlab.spec.costs import Cost
from satlab.spec.model import Axis, ModelSpec
from satlab.spec.plugins import blamed_on, load_class


class Part(Initialised):
    axis: ClassVar[Axis]

    def __init__(self, spec: ModelSpec, index: int) -> None:
        """`index` is the layer's, from 0."""
        super().__init__()
        self.spec, self.index = spec, index

    def spans(self) -> tuple[int, ...]:
        """The length of each window, block or chunk. The audit cuts at their boundaries."""
        return ()

    @classmethod
    def count(cls, spec: ModelSpec, index: int, seq_len: int, **options: Any) -> Cost:
        """The part's cost. It is measured on the meta device, unless a subclass declares it."""
        with torch.device("meta"):
            part = cls(spec, index, **options)
            return measure_cost(part._sample_output, part._own_parameters(), spec, seq_len)

    def _own_parameters(self) -> list[Tensor]:
        return list(self.parameters())

    def _sample_output(self, x: Tensor) -> Tensor:
        return self(x)


def measure_cost(
    forward: Callable[[Tensor], Tensor], parameters: list[Tensor], spec: ModelSpec, seq_len: int
) -> Cost:
    """The cost of a function of hidden states. Call it on the meta device."""

    def flops_per_token(length: int) -> int:
        formulas = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
        with (
            torch.enable_grad(),
            FlopCounterMode(display=False, custom_mapping=formulas) as counter,
        ):
            forward(torch.empty(1, length, spec.d_model, requires_grad=True)).sum().backward()
        return round(counter.get_total_flops() / length)

    flops, at_half = flops_per_token(seq_len), flops_per_token(max(1, seq_len // 2))
    matrices = sum(parameter.numel() for parameter in parameters if parameter.ndim == 2)
    return Cost(
        matrices=matrices,
        vectors=sum(parameter.numel() for parameter in parameters) - matrices,
        work=flops - 6 * matrices,
        masked_work=flops - at_half,  # the average token has half the context behind it
    )


def _convolution_backward_flops(
    output: Sequence[int], x: Sequence[int], weight: Sequence[int], *options: Any, **_: Any
) -> int:
    """One forward pass for each gradient. torch's own formula forgets `groups` for the weight's."""
    *_unused, is_transposed, _output_padding, _groups, wanted = options
    batch, _channels, *positions = x if is_transposed else output
    return 2 * batch * math.prod(positions) * math.prod(weight) * sum(wanted[:2])


AnyPart = TypeVar("AnyPart", bound=Part)


def build(
    built_in: Mapping[str, type[AnyPart]], name: str, spec: ModelSpec, index: int, role: str
) -> AnyPart:
    """`role` is the part's name within its layer."""
    plugin = spec.plugin(next(iter(built_in.values())).axis, name)
    if plugin is None:
        return built_in[name](spec, index)
    own_seed = named_seed(torch.initial_seed(), f"blocks.{index}.{role}")
    # It is built on the CPU, since a GPU's generator is not seeded and would draw other values.
    device = torch.get_default_device()
    workshop = device if device.type == "meta" else torch.device("cpu")
    with blamed_on(plugin, "could not be built"), global_seed(own_seed), workshop:
        part: AnyPart = load_class(plugin)(spec, index, **plugin.options)
    part.is_plugin = True
    return part if device == workshop else part.to(device)
