"""The typed config of `satlab distill`. As for training, a default here must never change."""

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from satlab.spec.config import (
    BaseConfig,
    Count,
    Fraction,
    Momentum,
    Positive,
    Section,
    Seed,
    Text,
    Trainer,
    Whole,
)

Site = Literal["encoder", "decoder", "cross"]
Method = Literal["alr", "alrr", "aslr", "elr"]
Stage = Literal["teacher", "fit", "splice", "finetune", "scratch"]
SITES: tuple[Site, ...] = get_args(Site)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple | None) else [value]


def _named_sites(value: Any) -> Any:
    return SITES if value == "all" else () if value in (None, "none") else _as_list(value)


Sites = Annotated[
    tuple[Site, ...],
    BeforeValidator(_named_sites),
    AfterValidator(lambda sites: tuple(site for site in SITES if site in sites)),
]
Layers = Annotated[
    tuple[Annotated[Whole, Field(ge=0)], ...],
    Field(min_length=1),
    BeforeValidator(_as_list),
    AfterValidator(lambda layers: tuple(sorted(set(layers)))),
]


class Pairs(Section):
    name: Literal["generated", "files", "hf", "iwslt2017"]
    source: Text | None = None  # a file, or else a language
    target: Text | None = None
    val_source: Text | None = None
    val_target: Text | None = None
    test_source: Text | None = None
    test_target: Text | None = None
    encoding: Text = "utf-8"
    path: Text | None = None
    subset: Text | None = None
    folder: Text | None = None
    revision: Text | None = None
    split: Text = "train"
    val_split: Text | None = "validation"
    test_split: Text | None = "test"
    direction: Literal["de-en", "en-de", "en-fr", "fr-en"] | None = None
    max_length: Annotated[Whole, Field(ge=2)]
    min_count: Count = 1


class Teacher(Section):
    layers: Count
    d_model: Count
    heads: Count
    d_ff: Count
    dropout: Momentum
    label_smoothing: Momentum
    epochs: Positive
    batch_tokens: Count
    lr: Positive
    warmup: Count
    cooldown: Fraction = 0.0
    seed: Seed


class Student(Section):
    sites: Sites
    layers: dict[Site, Layers]  # a site that it lacks has all of them
    method: Method
    cross: Literal["causal", "paper"]
    size: Literal["xs", "s", "m", "l"]
    hidden: Annotated[Whole, Field(ge=2)] | None = None
    context: Annotated[Whole, Field(ge=2)] | None = None
    rates: dict[Site, Positive | None]

    @model_validator(mode="before")
    @classmethod
    def _give_each_site_its_layers(cls, raw: Any) -> Any:
        """One list stands for every site's."""
        if not isinstance(raw, dict) or isinstance(layers := raw.get("layers"), dict):
            return raw
        sites = [site for site in SITES if site in _named_sites(raw.get("sites"))]
        return raw | {"layers": {} if layers in (None, "all") else dict.fromkeys(sites, layers)}


class Finetune(Section):
    epochs: Positive
    lr: Positive


class Batch(Section):
    sequences: Count
    micro: Count | None = None


class OneDevice(Trainer):
    name: Literal["auto"] = "auto"
    devices: Literal[1] = 1
    num_nodes: Literal[1] | None = None
    compile: Literal[False] = False
    activation_checkpointing: Literal["auto"] = "auto"


class DistillConfig(BaseConfig):
    DATA_KEYS: ClassVar[set[str]] = {"pairs", "teacher", "run"}

    trainer: OneDevice
    pairs: Pairs | None  # these two are None where `run` is the teacher
    teacher: Teacher | None
    run: Text | None = None
    trust_plugins: StrictBool = False
    student: Student
    control: Literal["none", "mean", "scratch", "finetune"]
    finetune: Finetune
    batch: Batch
    beam: Count

    @property
    def batch_sequences(self) -> int:
        return self.batch.sequences

    @property
    def label(self) -> str:
        """The arm's name, such as encoder-alr-m, cross-paper-l or all-causal-s-scratch."""
        student, sites = self.student, self.student.sites
        if self.arm or not sites:
            return self.arm or "teacher"
        words = ["all" if sites == SITES else "+".join(sites)]
        if self.control != "mean":
            if "encoder" in sites:
                words.append(student.method)
            if "cross" in sites:
                words.append(student.cross)
            words += [f"h{student.hidden}" if student.hidden else student.size]
        chosen = ["+".join(map(str, student.layers.get(site, ["all"]))) for site in sites]
        if student.layers:
            words.append(f"layers{'_'.join(chosen) if len(set(chosen)) > 1 else chosen[0]}")
        if self.control != "none":
            words.append(self.control)
        return "-".join(words)
