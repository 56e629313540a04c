"""The shape of a site's students, their parameters and their memory."""

from typing import Any, Literal

from satlab.distill.spec.config import DistillConfig, Method, Site
from satlab.spec.config import Section
from satlab.spec.memory import Memory

# The hidden width is the input width divided by these.
DIVISORS = {"xs": 256, "s": 128, "m": 8, "l": 2}
PER_HEAD_DIVISORS = {"xs": 32, "s": 16, "m": 8, "l": 4}
# Weight, gradient and two moments, and the copies that a pass makes of the first two.
STATE_BYTES, WORKSPACE_BYTES = 16, 6
ACTIVATION_BYTES = 24  # for each number that a net's layers take in or give out


class Students(Section):
    """One for each of `layers`, all alike."""

    site: Site
    method: Method
    # Whole: all positions at once. Prefix: each position from those up to it. Mean: a constant.
    form: Literal["whole", "prefix", "mean"]
    layers: tuple[int, ...]
    slots: int  # positions
    width: int  # of each position's input
    out_width: int
    hidden: int
    nets: int = 1  # which share the output's width between them

    @property
    def inputs(self) -> int:
        return self.slots * self.width * (2 if self.site == "cross" else 1)

    @property
    def outputs(self) -> int:
        """The number of outputs of one net."""
        return self.out_width // self.nets * (self.slots if self.form == "whole" else 1)

    @property
    def params_per_layer(self) -> int:
        if self.form == "mean":
            return self.out_width
        norms = 2 * (self.inputs + self.hidden)
        linears = (self.inputs + 1) * self.hidden + (self.hidden + 1) * self.outputs
        return self.nets * (norms + linears)

    @property
    def params(self) -> int:
        return len(self.layers) * self.params_per_layer

    @property
    def sees_future(self) -> bool:
        return self.site == "cross" and self.form == "whole"

    def memory(self) -> Memory:
        """The memory that training them takes."""
        hidden = self.hidden * (self.slots if self.form == "prefix" else 1)
        numbers = self.nets * (self.inputs + hidden) + self.slots * self.out_width
        per_sequence = ACTIVATION_BYTES * len(self.layers) * numbers
        return Memory(STATE_BYTES * self.params, WORKSPACE_BYTES * self.params, per_sequence)


def students_of(definition: dict[str, Any]) -> list[Students]:
    return list(map(Students.model_validate, definition["students"]))


def shape_students(
    config: DistillConfig,
    site: Site,
    layers: tuple[int, ...],
    slots: int,
    width: int,
    out_width: int,
) -> Students:
    asked, is_mean = config.student, config.control == "mean"
    method = asked.method if site == "encoder" else "alr"
    is_whole = site == "encoder" or (site == "cross" and asked.cross == "paper")
    students = Students(
        site=site,
        method=method,
        form="mean" if is_mean else "whole" if is_whole else "prefix",
        layers=layers,
        slots=slots,
        width=width,
        out_width=out_width,
        hidden=0,
        nets=config.teacher.heads if method == "aslr" and config.teacher else 1,
    )
    divisor = (PER_HEAD_DIVISORS if method == "aslr" else DIVISORS)[asked.size]
    # The norm after a single hidden unit would erase it.
    hidden = asked.hidden or max(2, students.inputs // divisor)
    return students if is_mean else students.model_copy(update={"hidden": hidden})
