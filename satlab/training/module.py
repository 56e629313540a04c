"""The Lightning module of a language model."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import sdpa_kernel
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint as recomputed

from satlab.data.batches import TrainingBatches, validation_batches
from satlab.data.corpus import Corpus
from satlab.data.facts import Planter
from satlab.evaluation.gates.statistics import gate_statistics
from satlab.evaluation.loss import validation_loss
from satlab.model import Transformer
from satlab.model.init import named_seed
from satlab.model.loss import summed_loss
from satlab.model.softmax import WITHOUT_CUDNN
from satlab.runs.metrics import Record
from satlab.runtime import hardware
from satlab.runtime.checkpoints import Checkpoint, Content
from satlab.spec.plan import Plan
from satlab.spec.schedules import decay_start, warmup_steps
from satlab.training.compiling import compile_blocks
from satlab.training.gate_watch import GateWatch
from satlab.training.job import Job
from satlab.training.kernel_choice import kernels_by_mixer
from satlab.training.micro_batches import MicroBatch, MicroBatches
from satlab.training.optimizers import build_optimizer
from satlab.training.sharding import sharded_transformer
from satlab.training.state import load_imported_weights, load_weights
from satlab.training.trainee import Trainee

GATES_EVERY = 25
GATE_TOKENS = 512


@dataclass(frozen=True)
class LanguageJob(Job):
    plan: Plan
    corpus: Corpus

    @property
    def mask_at(self) -> int | None:
        return self.corpus.tokenizer.separator if self.plan.config.mask_documents else None


class LanguageModel(Trainee):
    job: LanguageJob
    model: Transformer
    can_be_extended = True

    def __init__(self, job: LanguageJob, checkpoint: Checkpoint | None) -> None:
        super().__init__(job, checkpoint)
        plan, schedule = job.plan, job.plan.config.schedule
        self.guess_loss = math.log(plan.model.vocab_size)
        self.flops_per_token = plan.counts.flops_per_token
        self.may_leave_parameters_unused = bool(plan.model.plugins)
        # A plug-in may pass torch a mask of its own, under which cuDNN can give NaN.
        self.avoids_cudnn = any(plan.model.plugin("mixer", name) for name in plan.model.mixers)
        self.pinned_step = decay_start(schedule, plan.steps) if schedule.name == "wsd" else None
        self.gate_watch = GateWatch(plan.steps, warmup_steps(schedule, plan.steps))

    @property
    def tokens(self) -> int:
        return self.step * self.job.plan.config.batch.tokens

    def configure_model(self) -> None:
        plan, settings = self.job.plan, self.job.settings
        spec, seed, layout = plan.model, plan.config.seed, settings.layout
        if layout.strategy == "fsdp":
            self.model = sharded_transformer(spec, seed, layout, self.job.world.device)
        else:
            self.model = Transformer(spec, seed).to(self.job.world.device)
        self.model.kernels = kernels_by_mixer(settings.kernels, self.job.world)
        if self.checkpoint:
            load_weights(self.model, self.checkpoint)
        elif plan.config.pretrained:
            load_imported_weights(self.model, plan.config)
        for block in self.model.blocks if layout.recompute else ():
            block.forward = partial(recomputed, block.forward, use_reentrant=False)
        if settings.compile:
            compile_blocks(self.model)

    def build_optimizer(self) -> Optimizer:
        optim, precision = self.job.plan.config.optim, self.job.record.precision
        return build_optimizer(self.model, optim, precision, self.job.world.place.size)

    def passes(self, steps: range) -> MicroBatches:
        job, config = self.job, self.job.plan.config
        planter = Planter(config, job.corpus.tokenizer) if config.facts.count else None
        batches = TrainingBatches(
            job.corpus.sources,
            config.seq_len,
            config.batch_sequences,
            config.seed,
            job.mask_at,
            planter,
        )
        return MicroBatches(batches, steps, job.settings.layout, job.world)

    def training_step(self, batch: MicroBatch) -> Tensor:
        config, layout = self.job.plan.config, self.job.settings.layout
        done = len(self.losses)
        if self.job.plan.model.plugins:  # one may use dropout, and a resumed run must draw the same
            number = self.job.world.place.rank * layout.accumulation + done
            torch.manual_seed(named_seed(config.seed, f"{self.step}/{number}"))
        if isinstance(self.model, FSDPModule):
            # Between nodes, once a step. Within one, every pass, or gradients would not be sharded.
            self.model.set_requires_all_reduce(done + 1 == layout.accumulation)
        hidden = self.model.hidden_states(batch.inputs, documents=batch.documents)
        fused = self.job.settings.compile and not hidden.is_cpu  # a CPU is quicker without
        sums = summed_loss(hidden, self.model.head, batch.targets, config.z_loss, fused)
        self.losses.append(sums.cross_entropy / batch.scored_in_step)
        # Every token of the step weighs the same, so undo the means over passes and over ranks.
        return sums.objective * (layout.accumulation * layout.ranks / batch.scored_in_step)

    def probe(self, validate: bool) -> Record:
        job, model, seq_len = self.job, self.model, self.job.plan.config.seq_len
        found: Record = {}
        if not validate and self.step != 1 and self.step % GATES_EVERY:
            return found
        model.eval()
        # Eager, so that hooks fire, other shapes cause no recompilation, and `eval` agrees.
        with (
            torch.compiler.set_stance("force_eager"),
            hardware.autocast(job.world.device, job.settings.precision),
            sdpa_kernel(WITHOUT_CUDNN),
        ):
            if validate:
                result = validation_loss(
                    model, job.corpus, seq_len, job.settings.layout.micro, job.mask_at, job.world
                )
                found |= result.metrics()
            sequences = max(1, GATE_TOKENS // seq_len)
            main = max(job.corpus.sources, key=lambda source: source.weight)
            batches = validation_batches(main.val, seq_len, sequences, job.mask_at)
            found |= gate_statistics(model, next(batches))
        if isinstance(model, FSDPModule):
            model.reshard()  # which a backward pass does otherwise
        model.train()
        self.gate_watch.check({"step": self.step} | found)
        return found

    def own_facts(self) -> Content:
        return {"spec": self.model.spec.to_dict()}

    def memory_remedy(self) -> str:
        layout = self.job.settings.layout
        ways = []
        if layout.micro > 1:
            ways.append("a lower batch.micro")
        if not layout.recompute:
            ways.append("trainer.activation_checkpointing=true")
        ways.append(
            "more trainer.devices" if layout.shards > 1 else "trainer=fsdp on several devices"
        )
        return (
            f"These change no result, and the run resumes with them: {'; '.join(ways)}. "
            "Otherwise, lower seq_len or the size."
        )
