"""Make W&B hold what a study's run folders hold."""

from collections.abc import Mapping
from pathlib import Path

import wandb

from satlab.errors import SatlabError, counted, summarise
from satlab.log import log
from satlab.lookup import find_command
from satlab.runs.claims import holder
from satlab.runs.folder import RunFolder
from satlab.runs.study import list_runs
from satlab.spec.config import BaseConfig, RunConfig
from satlab.training.wandb_log import WandbLog


def sync_study(study: Path, where: Mapping[str, str]) -> int:
    """Upload a study's runs, and return how many failed. `where` may name a project or entity."""
    folders, failed = list_runs(study), 0
    _log_in()
    for folder in folders:
        try:
            log.info(f"{folder.path.name}: {_sync_run(folder, where)}")
        except (SatlabError, wandb.Error) as error:
            reason = error if isinstance(error, SatlabError) else f"{summarise(error)}."
            log.error(f"satlab sync: {folder.path.name}: {reason}")
            failed += 1
    return failed


def _log_in() -> None:
    try:
        has_key = wandb.login(prompt=False, verify=True)
    except wandb.Error as error:
        raise SatlabError(
            f"W&B did not accept the login ({summarise(error)}). `satlab doctor` says more."
        ) from None
    if not has_key:
        raise SatlabError("W&B has no key, or is set to offline. Run `wandb login`.")


def _sync_run(folder: RunFolder, where: Mapping[str, str]) -> str:
    record = folder.read_any_record()
    schema = RunConfig if record.command == "train" else find_command(record.command).CONFIG
    config: BaseConfig = folder.read_stored(schema)
    is_live = holder(folder.home, record.seed, record.arm_hash) is not None
    if is_live and config.logger.name == "wandb" and not any(folder.path.glob("wandb/offline-*")):
        return "is training, and sends its own steps."
    settings = {"project": config.logger.project or "satlab", **where}
    config = config.model_copy(update={"logger": config.logger.model_copy(update=settings)})
    sent = WandbLog(folder, config, record).upload()
    return f"sent {counted(sent, 'step')}." if sent else "W&B has every step."
