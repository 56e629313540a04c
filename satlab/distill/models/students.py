"""The students. Each is called as the module that it replaces, and reads a flattened sequence:

g(v) = W_2 LN(LeakyReLU(W_1 LN(v) + b_1)) + b_2
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from satlab.distill.models.translator import Dense, LayerNorm, Stream
from satlab.distill.spec.students import Students
from satlab.model.context import LayerCache
from satlab.model.init import Initialised, initialise

OUTPUT_GAIN = 0.1  # so that a fit need not first unlearn a loud random output


class Net(nn.Module):
    def __init__(self, shape: Students) -> None:
        super().__init__()
        self.input_norm, self.first = LayerNorm(shape.inputs), Dense(shape.inputs, shape.hidden)
        self.hidden_norm = LayerNorm(shape.hidden)
        self.second = Dense(shape.hidden, shape.outputs, OUTPUT_GAIN)

    def forward(self, flat: Tensor) -> Tensor:
        return self.finish(self.first(self.input_norm(flat)))

    def finish(self, pre_activation: Tensor) -> Tensor:
        return self.second(self.hidden_norm(F.leaky_relu(pre_activation)))


def flattened(x: Tensor, real: Tensor, slots: int) -> Tensor:
    """The flattened input has zeros for padding, and in the slots beyond it."""
    return F.pad(x * real.unsqueeze(-1), (0, 0, 0, slots - x.shape[1])).flatten(1)


def _flat_source(stream: Stream, slots: int) -> Tensor:
    assert stream.source is not None and stream.source_real is not None
    return flattened(stream.source, stream.source_real, slots)


class WholeStudent(nn.Module):
    """Computes all positions from all positions. With several nets, each gives one head's."""

    def __init__(self, shape: Students) -> None:
        super().__init__()
        self.shape, self.nets = shape, nn.ModuleList(Net(shape) for _ in range(shape.nets))

    def forward(self, x: Tensor, stream: Stream, _cache: LayerCache | None) -> Tensor:
        slots = self.shape.slots
        flat = flattened(x, stream.real, slots)
        if self.shape.site == "cross":
            flat = torch.cat((_flat_source(stream, slots), flat), dim=1)
        rows = torch.cat([net(flat).unflatten(1, (slots, -1)) for net in self.nets], dim=-1)
        return (rows[:, : x.shape[1]] * stream.real.unsqueeze(-1)).to(x.dtype)


class PrefixStudent(nn.Module):
    """For each position t, g of the sequence with the rows after t zeroed, in one pass.

    With the input norm's gain c and bias e, and S_t the sum over s <= t of W_s (c_s * x_s):

        W_1 LN(v) = (S_t - mean_t W_1 c) / sqrt(var_t + eps) + W_1 e

    The mean and the variance come from running sums too, and the sums are the decoding cache.
    For cross-attention, they start from the encoder's output.
    """

    def __init__(self, shape: Students) -> None:
        super().__init__()
        self.shape, self.net = shape, Net(shape)

    def forward(self, x: Tensor, stream: Stream, cache: LayerCache | None) -> Tensor:
        state = {} if cache is None else cache
        if not state:
            state |= self._constants(x)
            if self.shape.site == "cross":
                state["sums"] = self._terms(_flat_source(stream, self.shape.slots)[:, None], 0)
        slot = stream.start + self.shape.slots * (self.shape.site == "cross")
        sums = self._terms(x, slot).cumsum(1)
        if "sums" in state:
            sums = sums + state["sums"]
        state["sums"] = sums[:, -1:]
        return self._output(sums, state).to(x.dtype)

    def within_documents(self, x: Tensor, first: Tensor) -> Tensor:
        """The output, with the rows before `first`, [batch, time], zeroed too."""
        sums = F.pad(self._terms(x, 0).cumsum(1), (0, 0, 1, 0))
        earlier = sums.gather(1, first[..., None].expand(*x.shape[:2], sums.shape[-1]))
        return self._output(sums[:, 1:] - earlier, self._constants(x)).to(x.dtype)

    def _constants(self, x: Tensor) -> dict[str, Tensor]:
        norm, first = self.net.input_norm, self.net.first
        gain, bias = torch.stack((norm.gain, norm.bias)) @ first.weight
        rows = (len(x), 1, -1)  # since a cache is indexed by row
        return {"W_1 c": gain.expand(rows), "W_1 e + b": (bias + first.bias).expand(rows)}

    def _terms(self, x: Tensor, slot: int) -> Tensor:
        """Each row's part of S, of the sum of the inputs, and of the sum of their squares."""
        begin = slot * self.shape.width
        own = slice(begin, begin + x[0].numel())
        gain = self.net.input_norm.gain[own].view(x.shape[1:])
        weight = self.net.first.weight[own].unflatten(0, x.shape[1:])
        products = torch.einsum("btd,tdh->bth", x * gain, weight)
        exact = x.to(gain.dtype)  # sums are kept in the weights' precision, never in bf16
        moments = torch.stack((exact.sum(-1), exact.square().sum(-1)), dim=-1)
        return torch.cat((products.to(gain.dtype), moments), dim=-1)

    def _output(self, sums: Tensor, constants: LayerCache) -> Tensor:
        products, total, squares = sums.split([self.shape.hidden, 1, 1], dim=-1)
        mean = total / self.shape.inputs
        variance = (squares / self.shape.inputs - mean.square()).clamp(min=0)
        centred = torch.addcmul(products, mean, constants["W_1 c"].to(sums.dtype), value=-1)
        scale = (variance + LayerNorm.eps).rsqrt()
        return self.net.finish(torch.addcmul(constants["W_1 e + b"], centred, scale))


class MeanOutput(Initialised):
    """The control, which gives the same vector whatever its input."""

    def __init__(self, shape: Students) -> None:
        super().__init__()
        self.mean = self.declare("mean", shape.out_width, init=0.0)

    def forward(self, x: Tensor, _stream: object, _cache: LayerCache | None) -> Tensor:
        return self.mean.expand(*x.shape[:2], -1)

    def within_documents(self, x: Tensor, _first: Tensor) -> Tensor:
        return self(x, None, None)


def build_students(shape: Students, seed: int) -> nn.ModuleDict:
    """Each layer's student starts from the same weights, whichever other layers are replaced."""
    kind = {"whole": WholeStudent, "prefix": PrefixStudent, "mean": MeanOutput}[shape.form]
    students = nn.ModuleDict({str(layer): kind(shape) for layer in shape.layers})
    initialise(students, seed, prefix=f"{shape.site}.")
    return students
