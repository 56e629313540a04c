"""What a stage stores: its run.json, and its scores in its `eval/` folder."""

from typing import Literal

from pydantic import BaseModel, ValidationError

from satlab.distill.spec.config import Stage
from satlab.errors import SatlabError
from satlab.files import read_json, write_json
from satlab.runs.evaluations import AuditOutcome
from satlab.runs.folder import RunFolder
from satlab.runs.record import BaseRecord

SCORE_FORMAT = 1
REMEDY = "Delete it, and run the command again."


class DistillRecord(BaseRecord):
    command: Literal["train", "distill"] = "distill"
    stage: Stage
    origin: str  # of the data, in words

    def _result(self) -> str:
        if self.stage == "fit":
            return f", with {self.val_loss:.1%} of the teacher's variance unexplained"
        return super()._result()

    def _rate_key(self) -> str:
        return {"fit": "optim.lr", "finetune": "finetune.lr"}.get(self.stage, "teacher.lr")


class Translations(BaseModel):
    hypotheses: list[str]
    beam: int
    tokens_per_second: float
    device: str


class TestSet(BaseModel):
    sources: list[str]
    references: list[str]
    summary: list[str]  # of the data
    bleu_with_long: float | None  # the teacher's, with the sentences over the length limit


class Losses(BaseModel):
    """The losses on the run's validation text, in windows of the students' context."""

    context: int
    teacher: float
    by_layer: dict[int, float]  # with that layer alone replaced
    together: float


class Score(BaseModel):
    format: int = SCORE_FORMAT
    key: str  # of the teacher's weights, the text and the decoding; scores compare within one
    params: int  # of the whole model
    audit: AuditOutcome
    translations: Translations | None = None
    test: TestSet | None = None  # kept with the teacher's
    losses: Losses | None = None

    def save(self, folder: RunFolder) -> None:
        folder.eval.mkdir(exist_ok=True)
        write_json(folder.eval / f"score-{self.key}.json", self.model_dump())


def saved_scores(folder: RunFolder) -> dict[str, Score]:
    scores = {}
    for path in sorted(folder.eval.glob("score-*.json")):
        try:
            score = Score.model_validate(read_json(path, SCORE_FORMAT, REMEDY))
        except ValidationError:
            raise SatlabError(f"{path} is damaged. {REMEDY}") from None
        scores[score.key] = score
    return scores
