"""A feed-forward that sets its own initial values, which this release overwrote."""

from torch import nn

from satlab.model import FeedForward, Linear


class Closed(FeedForward):
    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.up = Linear(spec.d_model, self.d_ff, spec.init_std)
        self.down = Linear(self.d_ff, spec.d_model, spec.init_std)
        nn.init.zeros_(self.down.weight)

    def forward(self, x):
        return self.down(self.up(x).relu())
