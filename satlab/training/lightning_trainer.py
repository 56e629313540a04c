"""Lightning's Trainer, set up for a job's strategy and with its own bookkeeping turned off."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from satlab.runtime.place import Place
from satlab.training.job import Job
from satlab.training.trainee import Trainee


class _Joined(LightningEnvironment):
    """The ranks have met already. To Lightning, each is a node of its own with one device,
    so that it starts no process and reads nothing of Slurm's or torchrun's."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self._place = place

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._place.rank

    def teardown(self) -> None:
        pass


class _DDP(DDPStrategy):
    """Lightning builds DDP on a side stream, which every backward pass must then wait for."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        device_ids = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, device_ids=device_ids, **self._ddp_kwargs)


@contextmanager
def trainer_for(module: Trainee, callback: Callback) -> Iterator[Trainer]:
    job = module.job
    device, layout = job.world.device, job.settings.layout
    # Its notices concern options that satlab sets and that users cannot reach.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        # The first layer's values are a view, and no layer changes them in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            num_nodes=layout.ranks,
            strategy=_strategy(job, module.may_leave_parameters_unused),
            plugins=[_Joined(job.world.place)],
            precision=job.settings.precision,
            accumulate_grad_batches=layout.accumulation,
            max_epochs=1,
            callbacks=[callback],
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        # Its handler for SIGTERM broadcasts from inside the signal, and then exits without saving.
        vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None
        yield trainer


def _strategy(job: Job, find_unused: bool) -> Strategy | str:
    layout = job.settings.layout
    if layout.strategy == "fsdp":
        return ModelParallelStrategy(data_parallel_size=layout.ranks, tensor_parallel_size=1)
    if layout.strategy == "ddp":
        return _DDP(gradient_as_bucket_view=True, find_unused_parameters=find_unused)
    return "auto"
