"""The content of run.json."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, field_validator

from satlab.spec.config import Precision
from satlab.spec.model import ModelSpec

RUN_FORMAT = 2
SOLVED_AT = 0.99  # the accuracy at which a task counts as solved

Status = Literal["running", "finished", "interrupted", "diverged", "failed"]


class Code(BaseModel):
    version: str
    commit: str | None
    source_sha256: str


class DataSource(BaseModel):
    origin: str  # in words
    revision: str | None  # the commit that was read, of a data set on the Hub
    weight: float
    train_tokens: int
    val_tokens: int


class Parent(BaseModel):
    """The run whose steps, up to this one, an extension took over."""

    arm_hash: str
    step: int


class Start(BaseModel):
    """The run whose weights this one began with."""

    arm: str
    arm_hash: str
    seed: int
    tokens: int  # that satlab had trained those weights on, in all
    loaded: list[str]  # the names of tensors
    resized: list[str]  # tables of positions, of which the first rows were loaded
    new: list[str]  # with their own initial values
    dropped: list[str]  # which only that run has


class Stretches(BaseModel):
    """One source's validation text, cut into equal stretches. Each has an entry in both lists."""

    weight: float  # the source's share of training
    tokens: list[int]  # that were scored
    nats: list[float]


class SpecialTokens(BaseModel):
    """What a pretrained model's files say, beyond its tokenizer.json."""

    start: int | None = None  # its bos_token, which the tokenizer need not add
    ends: list[int] = []  # every token at which it stops generating


class AuditRecord(BaseModel):
    """The checks of an arm's parts, on a small copy of its model, before it was trained."""

    outcome: Literal["passed", "failed", "skipped", "partial"]
    checks: list[str] = []  # those that passed
    layers: int | None = None  # of the copy
    d_model: int | None = None
    fault: str | None = None
    cache_fault: str | None = None  # If it has one, the model is decoded without its cache.


class Pace(BaseModel):
    """How fast a run's steps were once it had compiled and warmed up."""

    step_seconds: float
    device: str  # with all else that decides its speed
    faults: list[str] = []  # the reasons why this time should not be compared


class BaseRecord(BaseModel):
    """What every run records, whatever it trains."""

    # Fields that a later release adds survive being read and written here.
    model_config = ConfigDict(extra="allow")

    format: int = RUN_FORMAT
    command: Literal["train", "distill", "timing"] = "train"
    status: Status
    reason: str | None = None  # why it diverged or failed
    arm: str
    arm_hash: str
    seed: int
    step: int = 0
    steps: int
    tokens: int = 0
    checkpoint_step: int = 0  # of the newest checkpoint written
    params: int
    val_loss: float | None = None  # set only when finished
    data_fingerprint: str
    precision: Precision  # as chosen
    wandb_id: str
    code: Code  # that started the run
    resumed_with: list[Code] = []  # any other code that continued it
    libraries: dict[str, str]
    hardware: dict[str, Any]
    resumed_on: list[dict[str, Any]] = []  # any other hardware or strategy that continued it
    executions: list[dict[str, Any]] = []  # each micro-batch and the like that it has run with
    pace: Pace | None = None  # since it last resumed
    extended_from: Parent | None = None
    definition: dict[str, Any]  # what `arm_hash` is the hash of

    @property
    def is_done(self) -> bool:
        return self.status in ("finished", "diverged")

    @property
    def was_compiled(self) -> bool | None:
        """An old record may say only what was asked for."""
        choice = self.executions[-1].get("trainer.compile") if self.executions else None
        return choice if isinstance(choice, bool) else None

    def finish(self, last_metrics: dict[str, Any]) -> None:
        """The status comes last, since another thread may save the record at any moment."""
        self.val_loss, self.status = last_metrics["val_loss"], "finished"

    def outcome(self) -> str:
        if self.status == "finished":
            return f"Finished{self._result()}."
        if self.status == "diverged":
            return f"Diverged. {self.reason} Try a lower {self._rate_key()}."
        return f"Interrupted and saved at step {self.step}. The same command resumes it."

    def _result(self) -> str:
        return "" if self.val_loss is None else f" with validation loss {self.val_loss:.4f}"

    def _rate_key(self) -> str:
        return "optim.lr"


AnyRecord = TypeVar("AnyRecord", bound=BaseRecord)


class RunRecord(BaseRecord):
    """The record of a language model."""

    params_non_embedding: int
    params_active: int  # those that one token uses
    flops_per_token: int
    flops_per_token_causal: int
    causal_flops: bool  # which of the two counts it goes by
    match: dict[str, Any]  # reference, measure and mismatch
    val_bits_per_byte: float | None = None
    val_stretches: list[Stretches] = []  # of the final loss
    val_fingerprint: str
    val_text_fingerprint: str | None = None  # the same under any tokenizer
    tokenizer_sha256: str | None = None
    bytes_per_token: float | None = None  # of the training text
    data_sources: dict[str, DataSource]
    special_tokens: SpecialTokens | None = None  # of the pretrained model that it began as
    started_from: Start | None = None
    kernels: dict[str, list[str]] = {}  # by mixer, all that have trained it
    audit: AuditRecord | None = None
    plugin_libraries: dict[str, list[str]] = {}  # those that plug-ins import, with every version
    task: str | None = None  # with its difficulty, if the run trains on one and not on text
    floor: float | None = None  # the accuracy of a guess on the task's test rows
    val_accuracy: float | None = None
    test_accuracy: float | None = None

    @property
    def counted_flops(self) -> int:
        """For each token."""
        return self.flops_per_token_causal if self.causal_flops else self.flops_per_token

    @property
    def params_active_non_embedding(self) -> int:
        return self.params_non_embedding - (self.params - self.params_active)

    def finish(self, last_metrics: dict[str, Any]) -> None:
        for key in ("val_accuracy", "test_accuracy") if self.task else ("val_bits_per_byte",):
            setattr(self, key, last_metrics[key])
        super().finish(last_metrics)

    def _result(self) -> str:
        if self.test_accuracy is not None:
            word = "solved" if self.test_accuracy >= SOLVED_AT else "not solved within this budget"
            guess = f"a guess gets {self.floor:.1%}"
            return f" with test accuracy {self.test_accuracy:.2%}, where {guess}: {word}"
        return f"{super()._result()} ({self.val_bits_per_byte:.4f} bits per byte)"

    @field_validator("definition")
    @classmethod
    def _holds_a_model(cls, definition: dict[str, Any]) -> dict[str, Any]:
        try:
            ModelSpec.from_dict(definition["model"])
            int(definition["seq_len"])
        except (KeyError, TypeError) as error:
            raise ValueError(error) from error
        return definition
