"""Which of Slurm's partitions have GPUs, and whether a job's own does."""

import os
from dataclasses import dataclass
from typing import Self

from satlab.errors import SatlabError
from satlab.runs.queue import slurm


@dataclass(frozen=True)
class Partitions:
    names: list[str]
    with_gpus: list[str]
    default: str | None

    @classmethod
    def of_cluster(cls) -> Self:
        names, with_gpus, default = {}, {}, None
        # A partition has a line for each kind of node.
        for line in slurm("sinfo", "--all", "--noheader", "--format=%P %G").splitlines():
            marked, _, resources = line.strip().partition(" ")
            name = marked.removesuffix("*")
            names[name] = True
            if marked != name:
                default = name
            if any(one.partition(":")[0] == "gpu" for one in resources.split(",")):
                with_gpus[name] = True
        return cls(list(names), list(with_gpus), default)

    def chosen(self, asked: str | None) -> tuple[list[str], str]:
        """The partitions that sbatch will take, and a phrase that names them."""
        if from_environment := os.environ.get("SBATCH_PARTITION"):  # which beats a job's script
            phrase = f"The partition {from_environment}, from SBATCH_PARTITION,"
            return from_environment.split(","), phrase
        if asked:
            return asked.split(","), f"The partition {asked}"
        return [self.default] if self.default else [], f"The default partition, {self.default},"

    def has_gpus(self, asked: str | None) -> bool:
        """Raises if a job would get CPUs on a cluster that has GPUs."""
        names, phrase = self.chosen(asked)
        if set(names) & set(self.with_gpus):
            return True
        if self.with_gpus and set(names) & set(self.names):  # sbatch refuses any other name itself
            key = "SBATCH_PARTITION" if os.environ.get("SBATCH_PARTITION") else None
            raise SatlabError(
                f"{phrase} has no GPUs. These have: {', '.join(self.with_gpus)}. Choose one, as in "
                f"{key or 'hydra.launcher.partition'}={self.with_gpus[0]}, or give "
                "hydra.launcher.gpus_per_node=0 to train on CPUs."
            )
        return False
