"""What a part of a model costs. docs/mixers.md gives the convention."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Cost:
    """Parameters, and training FLOPs per token: 6 x (`matrices` - `inactive`) + `work`."""

    matrices: int = 0  # parameters of two dimensions, and those of declared stacks of matrices
    vectors: int = 0  # all other parameters
    work: int = 0  # for a token that has the whole context behind it
    masked_work: int = 0  # the share of `work` that the causal mask spares the average token
    inactive: int = 0  # the parameters in `matrices` that one token does not use
    memory: int = 0  # bytes a token that it keeps for the backward pass, beyond the vanilla part's

    @property
    def params(self) -> int:
        return self.matrices + self.vectors

    @property
    def flops(self) -> int:
        return 6 * (self.matrices - self.inactive) + self.work

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(**{key: value + getattr(other, key) for key, value in vars(self).items()})

    def __mul__(self, times: int) -> "Cost":
        return Cost(**{key: value * times for key, value in vars(self).items()})
