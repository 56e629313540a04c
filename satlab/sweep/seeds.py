"""The keys with which a sweep adds seeds until it has decided."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from satlab.config.overrides import take_text
from satlab.errors import SatlabError
from satlab.spec.checks import field_faults

MOST_SEEDS = 100
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Seeds(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    min: Annotated[int, Field(ge=2)] = 3
    max: Annotated[int, Field(le=MOST_SEEDS)]
    first: Annotated[int, Field(ge=0, lt=2**62)] = 0
    flops: Amount | None = None  # of all runs together
    per_round: Annotated[int, Field(ge=1)] | None = None
    # A sweep file has these two among its own keys.
    margin: Amount | None = None
    baseline: str | None = None

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.max < self.min:
            raise ValueError(f"seeds.max={self.max} is below seeds.min={self.min}")
        return self


def take_seed_keys(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The values of the `seeds.*` keys, and the other arguments."""
    keys = [one.partition("=")[0] for one in arguments if one.startswith("seeds.") and "=" in one]
    given, rest = {}, list(arguments)
    for key in dict.fromkeys(keys):
        value, rest = take_text(rest, key)
        given[key.removeprefix("seeds.")] = str(value)
    return given, rest


def combined(in_file: Seeds | None, given: dict[str, str]) -> Seeds | None:
    if not given:
        return in_file
    try:
        return Seeds.model_validate((in_file.model_dump() if in_file else {}) | given)
    except ValidationError as error:
        raise SatlabError(*(f"In seeds: {fault}" for fault in field_faults(error))) from None
