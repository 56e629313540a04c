"""Whether a stage fits in memory, and in how many passes."""

import math

from satlab.distill.spec.plan import DistillPlan
from satlab.errors import SatlabError
from satlab.runs.folder import open_run
from satlab.spec.layout import Layout
from satlab.spec.memory import GB, MAX_PASS_TOKENS, USABLE_SHARE, Memory

FROZEN_BYTES = 6  # for each of a teacher's parameters: itself, and its copy in bf16


def check_memory(plan: DistillPlan, available: float) -> Memory:
    """Refuse a stage that does not fit. A splice is never trained, so its largest fit counts."""
    if plan.stage == "splice":
        return max(
            (check_memory(fit, available) for fit in plan.needed_fits()), key=lambda m: m.state
        )
    parts = [students.memory() for students in plan.students]
    teacher = open_run(plan.config.run).read_record().params if plan.config.run else 0
    memory = Memory(
        sum(part.state for part in parts) + FROZEN_BYTES * teacher,
        sum(part.workspace for part in parts),
        sum(part.per_sequence for part in parts),
    )
    is_undivided = plan.stage in ("finetune", "scratch")  # its batch is the teacher's
    least = (
        plan.config.teacher.batch_tokens // plan.students[0].slots
        if plan.config.teacher and is_undivided
        else 1
    )
    if (needed := memory.total(least)) > available:
        shorter = "student.context" if plan.config.run else "pairs.max_length"
        raise SatlabError(
            f"The students of {plan.config.label} have {plan.student_params:,} parameters. "
            f"Training them needs about {needed / GB:,.1f} GB, "
            f"and there are {available / GB:,.1f} GB here. Lower "
            f"student.size, student.hidden or {shorter}, or choose fewer student.layers."
        )
    return memory


def lay_out(plan: DistillPlan, available: float) -> Layout:
    memory, config = check_memory(plan, available), plan.config
    micro, passes = config.batch.sequences, 1
    if plan.stage == "fit":
        room = (USABLE_SHARE * available - memory.total(0)) / memory.per_sequence
        most = min(room, MAX_PASS_TOKENS / plan.students[0].slots)
        passes = math.ceil(micro / (config.batch.micro or max(1, int(most))))
        micro = math.ceil(micro / passes)
    return Layout("single", 1, 1, 1, False, micro, passes, memory)
