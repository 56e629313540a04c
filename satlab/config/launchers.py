"""The launcher that `hydra/launcher` names: one of satlab's, or one of Hydra's."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from pydantic import ValidationError

from satlab.config.compose import Composer
from satlab.config.overrides import text_override
from satlab.errors import SatlabError
from satlab.launch.launcher import Launcher, More, Statuses, run_in_turn
from satlab.launch.parallel import DefaultLauncher, ParallelLauncher
from satlab.launch.slurm import SlurmLauncher
from satlab.log import is_printing
from satlab.runs.job import Job
from satlab.spec.checks import field_faults


def launcher_of(composer: Composer) -> Launcher:
    if all(line.startswith("hydra.searchpath") for line in composer.hydra_overrides):
        return DefaultLauncher()  # without composing, which takes a fifth of a second
    section = composer.compose([], with_hydra=True).hydra.launcher
    for launcher in (ParallelLauncher, SlurmLauncher):
        if section._target_ == f"{launcher.__module__}.{launcher.__name__}":
            options = cast(dict[str, Any], OmegaConf.to_container(section, resolve=True))
            del options["_target_"]
            try:
                return launcher.model_validate(options)
            except ValidationError as error:
                raise SatlabError(*field_faults(error, ("hydra", "launcher"))) from None
    return HydraLauncher(composer, is_basic=section._target_.endswith(".BasicLauncher"))


@dataclass
class HydraLauncher(Launcher):
    """Hands the jobs to one of Hydra's own launchers, with any callbacks that Hydra was given."""

    composer: Composer
    is_basic: bool

    @property
    def is_local(self) -> bool:
        return self.is_basic

    def launch(self, jobs: Sequence[Job], more: More = tuple) -> Statuses:
        # satlab has its own run folders and output, so Hydra's are turned off.
        quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null"]
        folder = text_override("hydra.sweep.dir", str(jobs[0].study / ".hydra")).choices[0]
        master = self.composer.compose([*quiet, folder, "hydra.sweep.subdir=."], with_hydra=True)
        callbacks: Any = _JobCallbacks(list(map(instantiate, master.hydra.callbacks.values())))
        work = partial(_run_current_job, jobs, is_printing())
        context = HydraContext(self.composer.loader, callbacks)
        launcher = Plugins.instance().instantiate_launcher(context, work, master)
        results = launcher.launch([[]] * len(jobs), initial_job_idx=0)
        return zip(jobs, [result.return_value for result in results], strict=True)


@dataclass
class _JobCallbacks:
    """Hydra's launchers call these two methods. Its own class for that is private."""

    callbacks: list[Any]

    def on_job_start(self, **arguments: Any) -> None:
        _notify(self.callbacks, "on_job_start", arguments)

    def on_job_end(self, **arguments: Any) -> None:
        _notify(reversed(self.callbacks), "on_job_end", arguments)


def _notify(callbacks: Iterable[Any], event: str, arguments: dict[str, Any]) -> None:
    """As in Hydra, a callback's fault is a warning, and ends no job."""
    for callback in callbacks:
        try:
            getattr(callback, event)(**arguments)
        except Exception as error:
            name = f"{type(callback).__name__}.{event}"
            warnings.warn(f"Callback {name} raised {type(error).__name__}: {error}", stacklevel=1)


def _run_current_job(jobs: Sequence[Job], prints: bool, _composed: DictConfig) -> str:
    return run_in_turn(jobs[HydraConfig.get().job.num], prints)
