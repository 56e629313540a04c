"""A feed-forward that changes no method, as a control in a screen of ideas."""

from torch import Tensor, nn

from satlab.model import FeedForward, ModelSpec, SwiGLU


class Placebo(FeedForward):
    """Vanilla's own SwiGLU under another name, from which it draws other initial weights."""

    def __init__(self, spec: ModelSpec, index: int, draw: int) -> None:
        super().__init__(spec, index)
        self.named = nn.ModuleDict({f"draw{draw}": SwiGLU(spec, index)})

    def forward(self, x: Tensor) -> Tensor:
        (swiglu,) = self.named.values()
        return swiglu(x)
