"""The launcher that `hydra/launcher` names: one of satlab's, or one of Hydra's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf
from pydantic import ValidationError

from satlab.config.compose import Composer
from satlab.config.overrides import text_override
from satlab.errors import SatlabError
from satlab.launch.parallel import ParallelLauncher
from satlab.launch.slurm import SlurmLauncher
from satlab.spec.checks import field_faults

OWN: dict[str, type[ParallelLauncher | SlurmLauncher]] = {
    f"{one.__module__}.{one.__name__}": one for one in (ParallelLauncher, SlurmLauncher)
}


def own_launcher(composer: Composer) -> ParallelLauncher | SlurmLauncher | None:
    """The launcher if it is one of satlab's, and otherwise None."""
    if not any("launcher" in line for line in composer.hydra_overrides):
        return None  # without composing, which takes a fifth of a second
    section = composer.compose([], with_hydra=True).hydra.launcher
    if (launcher := OWN.get(section._target_)) is None:
        return None
    options = cast(dict[str, Any], OmegaConf.to_container(section, resolve=True))
    del options["_target_"]
    try:
        return launcher.model_validate(options)
    except ValidationError as error:
        raise SatlabError(*field_faults(error, ("hydra", "launcher"))) from None


def has_hydra_settings(composer: Composer) -> bool:
    return any(not line.startswith("hydra.searchpath") for line in composer.hydra_overrides)


def launch_with_hydra(
    composer: Composer, job: Callable[[int], str], jobs: int, folder: Path
) -> list[str]:
    """Call `job` with each job's number, through one of Hydra's own launchers."""
    # satlab has its own run folders and output, so Hydra's are turned off.
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null"]
    where = [text_override("hydra.sweep.dir", str(folder)).choices[0], "hydra.sweep.subdir=."]
    master = composer.compose([*quiet, *where], with_hydra=True)
    launcher = Plugins.instance().instantiate_launcher(
        HydraContext(composer.loader, Callbacks(master)), partial(_numbered, job), master
    )
    return [one.return_value for one in launcher.launch([[]] * jobs, initial_job_idx=0)]


def _numbered(job: Callable[[int], str], _composed: DictConfig) -> str:
    return job(HydraConfig.get().job.num)
