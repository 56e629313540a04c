"""Lightning's Trainer, set up for a run's strategy and with its own bookkeeping turned off."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from satlab.runtime.rank_info import RankInfo
from satlab.training.callbacks import build_callbacks
from satlab.training.module import TrainingModule
from satlab.training.settings import Settings


class _Joined(LightningEnvironment):
    """The ranks have met already. To Lightning, each is a node of its own with one device,
    so that it starts no process and reads nothing of Slurm's or torchrun's."""

    def __init__(self, rank_info: RankInfo) -> None:
        super().__init__()
        self._rank_info = rank_info

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._rank_info.rank

    def teardown(self) -> None:
        pass


class _DDP(DDPStrategy):
    """Lightning builds DDP on a side stream, which every backward pass must then wait for."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        device_ids = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, device_ids=device_ids, **self._ddp_kwargs)


class _ReleaseAfterFault(Callback):
    def on_exception(self, trainer: Trainer, module: Any, *_: Any) -> None:
        module.on_train_end()


class _StepLogger(Logger):
    """Takes the metrics of a callback that logs through `trainer.logger`."""

    name, version = "satlab", 0

    def __init__(self, module: TrainingModule) -> None:
        self._log = module.log

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        for name, value in metrics.items():
            self._log(name, value)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """config.yaml has them already."""


@contextmanager
def trainer_for(module: TrainingModule) -> Iterator[Trainer]:
    """The module applies its own precision and accumulation, so Lightning is told of neither."""
    world, settings = module.run.world, module.run.settings
    callbacks = build_callbacks(module.plan, module.checkpoint)
    # Its notices concern options that satlab sets and that users cannot reach.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        # The first layer's values are a view, and no layer changes them in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        trainer = Trainer(
            accelerator=world.device.type,
            devices=[world.device.index] if world.device.type == "cuda" else 1,
            num_nodes=settings.layout.ranks,
            strategy=_strategy(settings),
            plugins=[_Joined(world.rank_info)],
            max_epochs=1,
            callbacks=[*callbacks, _ReleaseAfterFault()],
            use_distributed_sampler=False,
            logger=_StepLogger(module) if callbacks else False,
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        # Its handler for SIGTERM broadcasts from inside the signal, and then exits without saving.
        vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None
        # Callbacks read `trainer.global_step`, which would start from 0 again in a resumed run.
        counter: Any = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        counter.total = _StepCount(module)
        yield trainer


class _StepCount:
    def __init__(self, module: TrainingModule) -> None:
        self._module = module

    @property
    def completed(self) -> int:
        return self._module.step


def _strategy(settings: Settings) -> Strategy | str:
    layout = settings.layout
    if layout.strategy == "fsdp":
        return ModelParallelStrategy(data_parallel_size=layout.ranks, tensor_parallel_size=1)
    if layout.strategy == "ddp":
        return _DDP(gradient_as_bucket_view=True, find_unused_parameters=settings.has_plugins)
    return "auto"
