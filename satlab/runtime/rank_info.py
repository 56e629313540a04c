"""A process's rank among those that train one run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # ranks on each node
    meeting: str = ""  # the file:// or tcp:// address at which the ranks find each other

    @property
    def nodes(self) -> int:
        return self.size // self.local_size

    @property
    def is_leader(self) -> bool:
        """The rank that prints, logs and holds the claim on the run."""
        return self.rank == 0
