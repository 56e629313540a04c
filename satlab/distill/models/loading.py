"""Put a finished stage's model together, from its own weights and those that it builds on."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from satlab.distill.models.splicing import splice
from satlab.distill.models.students import build_students
from satlab.distill.models.translator import Translator
from satlab.distill.spec.config import Teacher
from satlab.distill.spec.plan import Source
from satlab.distill.spec.students import Students, students_of
from satlab.errors import SatlabError
from satlab.evaluation.loaded_model import LoadedModel
from satlab.evaluation.loading import stored_state_dict
from satlab.runs.folder import REMEDY, RunFolder, locate_run, open_run
from satlab.runtime.checkpoints import load_latest

Weights = dict[str, Tensor]
AGAIN = "Run the `satlab distill` command again, which makes a new run from what is there now."


def final_weights(folder: RunFolder, expected: str | None = None) -> Weights:
    record, checkpoint = folder.read_any_record(), load_latest(folder.checkpoints)
    if record.status != "finished":
        raise SatlabError(f"{folder.path} is {record.status}, and this needs a finished run.")
    if checkpoint is None or checkpoint.step != record.steps:
        raise SatlabError(f"The final checkpoint of {folder.path} is missing or damaged. {REMEDY}")
    checkpoint.check_owner(folder, record)
    weights = stored_state_dict(checkpoint)
    _check(folder, weights, expected)
    return weights


def _check(folder: RunFolder, weights: Weights, expected: str | None) -> None:
    if expected and _hash(weights) != expected:
        raise SatlabError(f"{folder.path} has been trained anew since it was built on. {AGAIN}")


def _hash(weights: Weights) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        total.update(name.encode())
        if isinstance(tensor, Tensor):  # A part's extra state need not be one.
            total.update(tensor.cpu().contiguous().numpy().data)
    return total.hexdigest()[:16]


def as_source(folder: RunFolder) -> Source:
    record = folder.read_any_record()
    return Source(
        folder.path.absolute(), record.arm_hash, record.seed, _hash(final_weights(folder))
    )


def sources_of(folder: RunFolder) -> tuple[Source | None, list[Source]]:
    """A run's teacher and its fits, which lie in the same study."""

    def find(identity: dict[str, Any]) -> Source:
        path = locate_run(folder.home, "", identity["seed"], identity["arm_hash"]).path
        if not path.exists():
            raise SatlabError(
                f"{folder.path} builds on seed {identity['seed']} of arm {identity['arm_hash']}, "
                f"which is not in {folder.home}. Keep a distillation's runs together."
            )
        return Source(path, **identity)

    definition = folder.read_any_record().definition
    teacher = definition.get("teacher_run")
    return teacher and find(teacher), list(map(find, definition.get("fits", ())))


def load_students(shape: Students, folder: RunFolder, expected: str | None = None) -> nn.ModuleDict:
    with torch.device("meta"):
        students = build_students(shape, 0)
    students.load_state_dict(final_weights(folder, expected), assign=True)
    return students


def translator_from(
    shape: Teacher, weights: Weights, students: Iterable[Students] = ()
) -> Translator:
    with torch.device("meta"):
        sizes = len(weights["source_embedding"]), len(weights["target_embedding"])
        model = Translator(shape, *sizes, seed=0)
        for own in students:
            splice(model, own, build_students(own, 0))
    model.load_state_dict(weights, assign=True)
    return model.eval()


def assemble(
    shape: Teacher, teacher: Source, students: Iterable[Students] = (), fits: Iterable[Source] = ()
) -> Translator:
    model = translator_from(shape, final_weights(RunFolder(teacher.path), teacher.weights))
    for own, fit in zip(students, fits, strict=True):
        splice(model, own, load_students(own, RunFolder(fit.path), fit.weights))
    return model.eval()


def load_translator(folder: RunFolder) -> Translator:
    definition = folder.read_any_record().definition
    shape, students = Teacher(**{"seed": 0} | definition["teacher"]), students_of(definition)
    if definition["stage"] not in ("fit", "splice"):
        return translator_from(shape, final_weights(folder), students)
    teacher, fits = sources_of(folder)
    assert teacher
    if definition["stage"] == "splice":
        return assemble(shape, teacher, students, fits)
    model = assemble(shape, teacher)
    splice(model, students[0], load_students(students[0], folder))
    return model.eval()


def load_language_teacher(
    run: str | Path, weights: str, trust_plugins: bool, cache_dir: str | None
) -> LoadedModel:
    loaded = LoadedModel.of_run(open_run(run), trust_plugins, cache_dir)
    _check(loaded.folder, loaded.model.state_dict(), weights)
    return loaded


def count_params(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
