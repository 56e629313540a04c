"""Read back what `satlab eval` has saved."""

from typing import Any, Literal

from pydantic import BaseModel

from satlab.files import read_json
from satlab.runs.folder import RunFolder

EVAL_FORMAT = 1

MEASURES = ("loss", "test", "splits", "recall", "facts", "gates", "depth")


class AuditOutcome(BaseModel):
    """What a causality audit has found, as it is printed and stored."""

    outcome: Literal["clean", "leak", "inconclusive"]
    detail: str

    def __str__(self) -> str:
        return f"{'Clean' if self.outcome == 'clean' else self.outcome.upper()}. {self.detail}"


def saved_findings(folder: RunFolder, step: int) -> dict[str, dict[str, Any]]:
    """The findings of that step's checkpoint, by name."""
    stored = {
        path.stem: read_json(path, EVAL_FORMAT, "Move it away, and evaluate the run again.")
        for path in sorted(folder.eval.glob("*.json"))
        if path.stem in MEASURES or path.stem.startswith(("task-", "measure-", "corpus-"))
    }
    return {name: finding for name, finding in stored.items() if finding.get("step") == step}
