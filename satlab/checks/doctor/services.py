"""Slurm and Weights & Biases. satlab trains without either."""

import re
import shutil
from dataclasses import asdict, replace

from satlab.checks.doctor.finding import Finding, last_line, run_isolated
from satlab.errors import SatlabError, summarise
from satlab.runtime.partitions import Partitions
from satlab.runtime.rank_info import RankInfo

WANDB_SECONDS = 45
WANDB_CURE = "On a node without internet, use logger.mode=offline and `satlab sync` later."


def check_slurm() -> Finding:
    if not shutil.which("sinfo"):
        return Finding("slurm", "skip", "There is no Slurm here.")
    try:
        partitions = Partitions.of_cluster()
    except SatlabError as error:
        # A client without a cluster is no fault of a machine that trains by itself.
        cure = "For hydra/launcher=slurm, use a login node, or set SLURM_CONF."
        return Finding("slurm", "warn", last_line(str(error)), cure)
    without = [name for name in partitions.names if name not in partitions.with_gpus]
    detail = (
        f"Partitions with GPUs: {', '.join(partitions.with_gpus) or 'none'}. "
        f"Without: {', '.join(without) or 'none'}."
    )
    try:
        partitions.has_gpus(None)
    except SatlabError as error:
        return Finding("slurm", "warn", detail, str(error), asdict(partitions))
    return Finding("slurm", "ok", detail, None, asdict(partitions))


def check_wandb() -> Finding:
    (found,) = run_isolated("wandb", _log_in, WANDB_CURE, WANDB_SECONDS)
    # A server that cannot be reached stops no run.
    return replace(found, status="warn") if found.cure == WANDB_CURE else found


def _log_in(_rank_info: RankInfo) -> list[Finding]:
    import wandb  # takes a second

    settings = wandb.setup().settings
    if settings.mode in ("offline", "dryrun", "disabled"):
        return [Finding("wandb", "ok", f"Its mode is set to {settings.mode}.")]
    try:
        is_logged_in = wandb.login(prompt=False, verify=True)
    except wandb.Error as error:
        detail = f"{summarise(error)}."
        if re.search("connect|respond", detail):  # W&B has one error for this and for a bad key
            return [Finding("wandb", "warn", detail, WANDB_CURE)]
        cure = "Run `wandb login --relogin`, and check WANDB_API_KEY and WANDB_BASE_URL."
        return [Finding("wandb", "fail", detail, cure)]
    if not is_logged_in:
        detail = "There is no key, so runs log offline."
        return [Finding("wandb", "warn", detail, "To see them online, run `wandb login`.")]
    return [Finding("wandb", "ok", f"Logged in to {settings.base_url}.")]
