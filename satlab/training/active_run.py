"""A run that is being trained, and the folder and record that it starts with."""

import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from threading import RLock
from typing import Any, Generic

import torch

from satlab.runs.claims import Claim
from satlab.runs.folder import RunFolder
from satlab.runs.ledger import note_begun
from satlab.runs.provenance import current_code, library_versions
from satlab.runs.record import AnyRecord, BaseRecord
from satlab.runs.task import Task
from satlab.runtime import hardware
from satlab.runtime.world import World
from satlab.spec.plan import SomePlan
from satlab.training.settings import Settings

_SAVING = RLock()  # The watchdog's thread saves the record too.


@dataclass(frozen=True)
class ActiveRun(Generic[SomePlan]):
    plan: SomePlan
    data: Any  # a language model's is a Corpus
    world: World
    claim: Claim | None  # the leader's, who alone writes the record and the metrics
    folder: RunFolder
    record: BaseRecord
    settings: Settings

    def save_record(self) -> None:
        if self.claim:
            with _SAVING:
                self.claim.check()
                self.folder.write_record(self.record)


def new_record(
    kind: type[AnyRecord], task: Task, world: World, settings: Settings, **own: Any
) -> AnyRecord:
    return kind(
        status="running",
        arm=task.plan.config.label,
        arm_hash=task.arm_hash,
        seed=task.seed,
        steps=task.plan.steps,
        data_fingerprint=task.fingerprint,
        precision=settings.precision,
        wandb_id=secrets.token_hex(6),
        code=current_code(kind.model_fields["command"].default),
        libraries=library_versions(),
        hardware=_machine(world, settings),
        definition=task.plan.definition(task.fingerprint),
        **own,
    )


def create_folder(task: Task, record: BaseRecord, fill: Callable[[RunFolder], None]) -> None:
    # Filled under another name, so that a kill leaves no run folder without its record.
    path = task.folder().path
    draft = RunFolder(path.with_name(f".{path.name}.partial"))
    shutil.rmtree(draft.path, ignore_errors=True)
    draft.path.mkdir()
    try:
        draft.write_config(task.plan.config)
        fill(draft)
        draft.write_record(record)
        draft.path.rename(path)
        note_begun(path.parent, record.arm_hash, record.seed)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def note_changes(record: BaseRecord, world: World, settings: Settings) -> None:
    """Record any code or hardware that differs from what the run has used so far."""
    used = {earlier.source_sha256 for earlier in (record.code, *record.resumed_with)}
    if (code := current_code(record.command)).source_sha256 not in used:
        record.resumed_with = [*record.resumed_with, code]
    if (machine := _machine(world, settings)) not in (record.hardware, *record.resumed_on):
        record.resumed_on = [*record.resumed_on, machine]
    way = {
        "batch.micro": settings.layout.micro,
        "trainer.activation_checkpointing": settings.layout.recompute,
        "trainer.compile": settings.compile,
        "threads": torch.get_num_threads(),
        "host_share": settings.host_share,
    }
    if way not in record.executions:
        record.executions = [*record.executions, way]


def _machine(world: World, settings: Settings) -> dict[str, Any]:
    return hardware.describe_hardware(world.device) | {
        "devices": settings.layout.devices,
        "nodes": settings.layout.nodes,
        "strategy": settings.layout.strategy,
    }
