"""Locks and free space where the runs will be kept."""

import shutil
from pathlib import Path

import psutil

from satlab.checks.doctor.finding import Finding
from satlab.errors import SatlabError, summarise
from satlab.runs.claims import claim, holder
from satlab.spec.memory import GB
from satlab.spec.plan import RunPlan

CHECKPOINT_BYTES = 12  # for each parameter: itself and AdamW's two moments
LOCAL_LOCKS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
LOCK_CURE = "Choose a runs_dir where flock holds across nodes. Lustre needs the mount option flock."


def check_locks(scratch: Path) -> Finding:
    """Check locks by taking a run's claim. One machine cannot show that a lock holds on another."""
    try:
        with claim(scratch, 0, "doctor"):
            is_seen = holder(scratch, 0, "doctor") is not None
        is_freed = holder(scratch, 0, "doctor") is None
    except (OSError, NotImplementedError, SatlabError) as error:
        return Finding("locks", "fail", f"A lock cannot be taken ({summarise(error)}).", LOCK_CURE)
    if not (is_seen and is_freed):
        return Finding("locks", "fail", "A lock does not keep a second job out.", LOCK_CURE)
    kind, options = _mount_of(scratch)
    facts = {"file_system": kind}
    if local := sorted(LOCAL_LOCKS & options):
        detail = f"The {kind} mount has {local[0]}, so locks hold on this node alone."
        return Finding("locks", "warn", detail, LOCK_CURE, facts)
    return Finding("locks", "ok", f"They hold on this {kind} file system.", None, facts)


def check_space(scratch: Path, plan: RunPlan) -> Finding:
    """Check the free space. While a run saves, it holds one checkpoint more than it keeps."""
    needed = CHECKPOINT_BYTES * plan.counts.params * (plan.config.checkpoint.keep + 1)
    free = shutil.disk_usage(scratch).free
    detail = (
        f"{free / GB:,.1f} GB are free. A run of {plan.counts.params / 1e6:,.0f}M parameters "
        f"needs {needed / GB:,.2f} GB."
    )
    facts = {"free_bytes": free, "needed_bytes": needed}
    if free < needed:
        return Finding("space", "fail", detail, "Free some, or choose another runs_dir.", facts)
    return Finding("space", "ok", detail, None, facts)


def _mount_of(path: Path) -> tuple[str, set[str]]:
    path = path.resolve()
    mounts = psutil.disk_partitions(all=True)
    above = [mount for mount in mounts if path.is_relative_to(mount.mountpoint)]
    if not above:
        return "unknown", set()
    # Of two mounts at one place, the later covers the earlier.
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint))
    return mount.fstype, set(mount.opts.split(","))
