"""A mixer that imports a local module, and draws random numbers."""

import ops
import torch.nn.functional as F

from satlab.model import Linear, Mixer


class Shift(Mixer):
    def __init__(self, spec, index):
        super().__init__(spec, index)
        self.out = Linear(spec.d_model, spec.d_model, spec.init_std)

    def mix(self, x, context):
        return self.out(F.dropout(ops.shift(x), 0.2, self.training))
