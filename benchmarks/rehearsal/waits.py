"""Count how often the training loop would make the host wait for a GPU.

The real loop runs on a CPU, and each read of a tensor's values counts. The model and the loss are
left out, since a CPU takes other paths through them. On the fake GPU, any read in them fails.
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.overrides import TorchFunctionMode

from satlab.data.prepare import prepare
from satlab.launch.run import train_run
from satlab.model import Transformer
from satlab.model.loss import summed_loss
from satlab.runs.job import Job
from satlab.runtime.world import World
from satlab.spec.plan import RunPlan
from satlab.training.figures import FigureReader
from satlab.training.module import TrainingModule

READS = {
    Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.nonzero,
    Tensor.__float__, Tensor.__int__, Tensor.__bool__, Tensor.__index__,
}  # fmt: skip
MOST_STEPS_THAT_WAIT = 0.1


class Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.by_step: Counter[int] = Counter()
        self.step = 0

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in READS and self.step:
            self.by_step[self.step] += 1
        return func(*args, **kwargs or {})

    def within_steps(self, training_step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def counted(module: TrainingModule, batch: Any) -> Tensor:
            self.step = module.step + 1
            return training_step(module, batch)

        return counted

    def left_out(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def uncounted(*args: Any, **kwargs: Any) -> Any:
            step, self.step = self.step, 0
            result = forward(*args, **kwargs)
            self.step = step
            return result

        return uncounted


def rehearse_waits(plan: RunPlan) -> str:
    corpus, reads = prepare(plan.config), Reads()
    counted_step = reads.within_steps(TrainingModule.training_step)
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.object(TrainingModule, "training_step", counted_step),
        # The count must not depend on this machine's speed.
        patch.object(FigureReader, "seconds_between_reads", 600),
        patch.object(Transformer, "hidden_states", reads.left_out(Transformer.hidden_states)),
        patch("satlab.training.module.summed_loss", reads.left_out(summed_loss)),
        reads,
    ):
        job = Job(plan, corpus.folder, corpus.fingerprint).with_config(runs_dir=scratch)
        train_run(job, World())
    found = f"the host waits in {len(reads.by_step)} of {plan.steps} steps: {list(reads.by_step)}"
    if not 0 < len(reads.by_step) <= MOST_STEPS_THAT_WAIT * plan.steps:
        raise RuntimeError(found)
    return found
