import json
from pathlib import Path

import torch

from satlab.config.compose import composer_for
from satlab.config.overrides import parse_overrides
from satlab.distill.models.splicing import splice
from satlab.distill.models.students import build_students
from satlab.distill.models.translator import Translator
from satlab.distill.pairs.words import END, PAD
from satlab.distill.planning import DISTILL, plan_arm

SHAPE = [
    "teacher.layers=2", "teacher.d_model=8", "teacher.heads=2", "teacher.d_ff=16",
    "pairs.max_length=6",
]  # fmt: skip
TOY = [
    *SHAPE, "pairs=files", "pairs.source=a.txt", "pairs.target=b.txt", "teacher.epochs=1",
    "teacher.batch_tokens=150", "teacher.warmup=2", "budget.steps=4", "batch.sequences=12",
    "trainer.precision=32-true", "logger=none",
]  # fmt: skip
STUDENTS = [
    *(f"student.method={method}" for method in ("alr", "alrr", "aslr", "elr")),
    "student.sites=decoder",
    "student.sites=cross",
    "student.sites=cross student.cross=paper",
]
WORDS = 7


def plan_of(*overrides):
    with composer_for(None, command=DISTILL) as composer:
        return plan_arm(composer, parse_overrides(" ".join(overrides).split())[0])


def shaken(module, seed=0):
    """So that no gain is 1 and no bias is 0."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.double().parameters():
        parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator).double()
    return module.eval()


def translator(*overrides, seed=0):
    plan = plan_of(*SHAPE, "student.hidden=5", *(overrides or ["student.sites=none"]))
    model = Translator(plan.config.teacher, WORDS, WORDS, seed)
    for shape in plan.students:
        splice(model, shape, build_students(shape, seed))
    return shaken(model, seed)


def sentences(*lengths, seed=0):
    ids = torch.randint(
        END + 1, WORDS, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed)
    )
    for row, length in zip(ids, lengths, strict=True):
        row[length - 1], row[length:] = END, PAD
    return ids


def write_toy_pairs():
    rows = [[f"w{n // 5**k % 5}" for k in range(2 + n % 3)] for n in range(150)]
    Path("a.txt").write_text("".join(f"{' '.join(row)}\n" for row in rows))
    Path("b.txt").write_text("".join(f"{' '.join(row[::-1]).upper()}\n" for row in rows))


def run_named(label, study="distill"):
    (folder,) = Path("runs", study).glob(f"{label}-seed*")
    return folder


def table(name, study="distill"):
    return json.loads(Path("runs", study, "report.json").read_text())["tables"][name]
