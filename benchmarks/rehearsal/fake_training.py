"""A plan's model and optimiser on the fake GPU, driven as training drives them."""

import torch

from benchmarks.rehearsal.fake_gpu import GPU
from satlab.kernels.slots import GPU_KERNELS, use_grouped_products
from satlab.model import Transformer
from satlab.model.loss import summed_loss
from satlab.runtime import hardware
from satlab.spec.config import Precision
from satlab.spec.execution import Execution
from satlab.spec.plan import RunPlan
from satlab.training.building import prepare_blocks
from satlab.training.optimizers import build_optimizer, clip_gradients, set_rate


class FakeTraining:
    """Build and use it within a `FakeGpu`."""

    def __init__(self, plan: RunPlan, execution: Execution, micro: int) -> None:
        config = plan.config
        self.plan, self.is_compiled = plan, execution.compiled
        asked = config.trainer.precision
        self.precision: Precision = "bf16-mixed" if asked == "auto" else asked
        self.model = Transformer(plan.model).to(GPU)
        self.model.kernels = dict.fromkeys(execution.fast_mixers, GPU_KERNELS)
        if execution.fast_mixers and self.precision == "bf16-mixed":
            use_grouped_products(self.model)
        prepare_blocks(
            self.model, config.trainer.activation_checkpointing is True, execution.compiled
        )
        self.optimizer = build_optimizer(self.model, config.optim, self.precision)
        self.tokens = torch.zeros(micro, config.seq_len, dtype=torch.long, device=GPU)
        self.documents = self.tokens if config.mask_documents else None

    def autocast(self) -> torch.autocast:
        return hardware.autocast(GPU, self.precision)

    def forward_and_backward(self) -> None:
        model, z_loss = self.model, self.plan.config.z_loss
        with self.autocast():
            hidden = model.hidden_states(self.tokens, documents=self.documents)
            sums = summed_loss(hidden, model.head, self.tokens, z_loss, self.is_compiled)
        sums.objective.backward()

    def update(self) -> None:
        clip_gradients(self.model.parameters(), 1.0)
        set_rate(self.optimizer, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
