"""What a part of a model costs. docs/mixers.md gives the convention."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Cost:
    """Parameters, and training FLOPs per token: 6 x `matrices` + `work`."""

    matrices: int = 0  # parameters of two dimensions
    vectors: int = 0  # all other parameters
    work: int = 0  # for a token that has the whole context behind it
    masked_work: int = 0  # the share of `work` that the causal mask spares the average token

    @property
    def params(self) -> int:
        return self.matrices + self.vectors

    @property
    def flops(self) -> int:
        return 6 * self.matrices + self.work

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(**{key: value + getattr(other, key) for key, value in vars(self).items()})

    def __mul__(self, times: int) -> "Cost":
        return Cost(**{key: value * times for key, value in vars(self).items()})
