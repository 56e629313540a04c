"""The Lightning module that learns to translate."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from satlab.distill.models.loading import assemble
from satlab.distill.models.splicing import splice
from satlab.distill.models.students import build_students
from satlab.distill.models.translator import Translator
from satlab.distill.pairs.batches import PairBatch, Sentences
from satlab.distill.pairs.bitext import Bitext, load_bitext
from satlab.distill.pairs.words import PAD
from satlab.distill.spec.plan import DistillPlan
from satlab.distill.training.job import training_sentences
from satlab.distill.training.module import Batches, StageModule
from satlab.model.draws import named_seed
from satlab.model.loss import LossSums
from satlab.runs.metrics import Record
from satlab.runtime.checkpoints import Checkpoint
from satlab.training.active_run import ActiveRun

FINETUNE_WARMUP = 0.1


def blank_translator(plan: DistillPlan, bitext: Bitext) -> Translator:
    assert plan.config.teacher
    seed = plan.config.seed
    model = Translator(plan.config.teacher, len(bitext.source), len(bitext.target), seed)
    for shape in plan.students:
        splice(model, shape, build_students(shape, seed))
    return model


class Translation(StageModule):
    """Trains a translator: the teacher, or a spliced model from its fits or from scratch."""

    model: Translator

    def __init__(self, run: ActiveRun[DistillPlan], checkpoint: Checkpoint | None) -> None:
        super().__init__(run, checkpoint)
        assert run.plan.config.teacher
        self.recipe, self.bitext = run.plan.config.teacher, load_bitext(run.data)
        self.is_finetuning = run.plan.stage == "finetune"

    def configure_model(self) -> None:
        plan = self.plan
        if self.is_finetuning and plan.teacher:
            self.adopt(assemble(self.recipe, plan.teacher, plan.students, plan.fits))
        else:
            self.adopt(blank_translator(plan, self.bitext))

    def build_optimizer(self) -> Optimizer:
        rate = self.config.finetune.lr if self.is_finetuning else self.recipe.lr
        group = {"params": list(self.model.parameters()), "peak_lr": rate}
        return torch.optim.Adam([group], betas=(0.9, 0.98), eps=1e-9, fused=True)

    def rate_factor(self) -> float:
        step, steps, warmup = self.step, self.plan.steps, self.recipe.warmup
        left = (steps - step + 1) / steps
        if self.is_finetuning:
            return min(1.0, step / (FINETUNE_WARMUP * steps), left / (1 - FINETUNE_WARMUP))
        cooling = min(1.0, left / self.recipe.cooldown) if self.recipe.cooldown else 1.0
        return cooling * min(step / warmup, math.sqrt(warmup / step))

    @property
    def guess_loss(self) -> float:
        return math.log(len(self.bitext.target))

    def batches(self, steps: range) -> Batches:
        sentences, seed = training_sentences(self.run.data), self.config.seed
        tokens = self.recipe.batch_tokens
        return Batches(steps, lambda n: sentences.take(sentences.of_like_length(n, tokens, seed)))

    def accumulate_gradients(self, batch: Any) -> dict[str, Tensor]:
        # So that a resumed run draws the same dropout.
        torch.manual_seed(named_seed(self.config.seed, str(self.step - 1)))
        with self.autocast():
            sums, tokens = self._losses(batch)
        self.manual_backward(sums.objective / tokens)
        self.seen += tokens
        return {"train_loss": sums.cross_entropy / tokens}

    def evaluate(self, validate: bool) -> Record:
        if not validate:
            return {}
        batches = Sentences(self.bitext, self.bitext.val.pairs).in_order(self.recipe.batch_tokens)
        with self.validating():
            sums, tokens = zip(*map(self._losses, batches), strict=True)
        return {"val_loss": sum(part.cross_entropy.item() for part in sums) / sum(tokens)}

    def _losses(self, batch: PairBatch) -> tuple[LossSums, int]:
        source, target = (torch.tensor(side, device=self.device) for side in batch)
        sums = self.model.losses(source, target, self.recipe.label_smoothing)
        return sums, int((batch.target != PAD).sum())
