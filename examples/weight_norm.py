"""A callback: log the norm of all weights."""

from typing import Any

import torch
from lightning.pytorch import Callback


class WeightNorm(Callback):
    def __init__(self, every: int = 1) -> None:
        self.every = every

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step % self.every == 0:
            pl_module.log("weight_norm", torch.nn.utils.get_total_norm(pl_module.parameters()))
