"""From overrides to a plan, through Hydra, with every fault on the way reported at once."""

import copy
import pickle
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from satlab.config.folders import own_configs, replaced_configs
from satlab.config.locations import (
    anchor_data,
    anchor_plugins,
    anchor_training_plugins,
    fill_vocab_size,
    fit_default_batch,
)
from satlab.config.overrides import Override, parse_overrides, parsed, quoted
from satlab.config.pretrained import adopt_pretrained
from satlab.config.received import ReceivedConfig, targets_in
from satlab.errors import SatlabError, choices, suggest, summarise
from satlab.files import bundled
from satlab.runs.folder import RECORD_FILE
from satlab.runs.migrate import lift_config
from satlab.runs.restore import restore_plan
from satlab.runs.trust import remember
from satlab.spec.checks import field_faults, reference_faults, validate
from satlab.spec.config import Arch, RunConfig, Size
from satlab.spec.plan import AnyPlan, RunPlan, make_plan
from satlab.spec.plugin_code import READ_BY_COMMAND
from satlab.spec.yaml_reading import MAX_BYTES, IsText, parse_yaml

COMPOSE_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError)
GROUPS = {path.name for path in bundled("conf").iterdir() if path.is_dir()} - {"hydra"}
STORED = "stored_run"
YOUR_OWN = {
    "arch": " For one of your own, add --config-dir DIR.",
    "optim": " For any other, use optim=custom optim.target=MODULE:CLASS.",
}
PLAIN_NUMBER = r"((optim|schedule|budget)\.\w+|seed|z_loss)=\d[\d.e+-]*"
# A stored run's model is solved again only if an override names one of these.
MODEL_KEYS = ("arch", "size", "match", "param", "tokenizer", "seq_len", "pretrained", "imported")
# The choices that take no plug-in. With any other, a key that its file lacks is one of its options.
CLOSED_CHOICES = {
    "optim": ("adamw", "muon"),
    "schedule": ("cosine", "wsd"),
    "objective": ("next_token",),
}


class Command(NamedTuple):
    """What composing needs to know of a command that trains."""

    name: str
    primary_config: str
    own_section: str  # which only its runs' configs have
    groups: tuple[str, ...]
    text_keys: str = ""  # a pattern of further keys whose values are taken as they are


TRAIN = Command(
    "train",
    "config",
    "arch",
    (
        "arch",
        "size",
        "match",
        "param",
        "data",
        "tokenizer",
        "optim",
        "schedule",
        "objective",
        "trainer",
        "logger",
    ),
)


@dataclass
class Composer:
    config_name: str
    hydra_overrides: list[str]  # those that configure Hydra itself, and so every job alike
    config_dir: Path | None = None
    may_download: bool = False  # a tokenizer or a pretrained model, to learn its size
    command: Command = TRAIN
    received: ReceivedConfig | None = None  # the stored config, if it starts from one
    # What the command needs of a stored config. It loads no plug-in for anything more.
    needs: Literal["data", "model", "training"] = "training"
    _composed: dict[tuple[str, ...], bytes] = field(default_factory=dict)
    _groups: dict[str, bool] = field(default_factory=dict)
    _resolved: dict[object, dict[str, Any]] = field(default_factory=dict)
    _plans: dict[object, RunPlan] = field(default_factory=dict)
    _references: dict[str, Arch] = field(default_factory=dict)

    @property
    def is_stored(self) -> bool:
        return self.config_name == STORED

    @property
    def loader(self) -> ConfigLoader:
        return GlobalHydra.instance().config_loader()

    @property
    def _search_path(self) -> list[str]:
        return [line for line in self.hydra_overrides if line.startswith("hydra.searchpath")]

    def compose(self, lines: Sequence[str], with_hydra: bool = False) -> DictConfig:
        return compose(self.config_name, [*self.hydra_overrides, *lines], with_hydra)

    def parse(self, arguments: Sequence[str]) -> tuple[list[Override], list[str]]:
        """The overrides that could be read, and a fault for each of the others."""
        return parse_overrides(arguments, self.loader, self.command.text_keys)

    def hydra_yaml(self) -> str:
        return OmegaConf.to_yaml({"hydra": self.compose([], with_hydra=True).hydra})

    def default_choices(self) -> dict[str, str]:
        return dict(self.compose([], with_hydra=True).hydra.runtime.choices)

    def lacks(self, choice: str, key: str) -> bool:
        """Whether a group's `choice`, such as optim=adamw, has no such key."""
        try:
            return key not in _keys(OmegaConf.to_container(self.compose([choice])))
        except COMPOSE_ERRORS:
            return False  # planning the job reports the choice itself

    def plan(self, overrides: Sequence[Override]) -> RunPlan:
        """Jobs that differ only in plain numbers are composed once, and an arm is planned once."""
        numbers = [one for one in overrides if re.fullmatch(PLAIN_NUMBER, one.choices[0])]
        values = {one.key: parsed(one.choices[0]).value() for one in numbers}
        family = (tuple(one for one in overrides if one not in numbers), tuple(values))
        arm = (family, repr(values | {"seed": None}))
        given = {one.key for one in overrides}
        if family in self._resolved:
            if arm in self._plans and re.fullmatch(r"\d{1,18}", str(values.get("seed"))):
                config = self._plans[arm].config.model_copy(update={"seed": values["seed"]})
                return replace(self._plans[arm], config=config)
            raw = copy.deepcopy(self._resolved[family])
            for key, value in values.items():
                section, _, name = key.rpartition(".")
                (raw[section] if section else raw)[name] = value
            self._plans[arm] = self._plan_resolved(raw, given)
            return self._plans[arm]
        shared = []

        def build(composed: DictConfig) -> RunPlan:
            adopt_pretrained(composed, overrides, self.may_download)
            self._adopt_base_size(composed)
            raw, written = resolve(composed), str(OmegaConf.to_container(composed))
            followed = " ".join(re.findall(r"\$\{[^}]*", written))
            # Another key may follow one of the numbers, as in placement_seed=${seed}.
            if not set(re.findall(r"\w+", followed)) & set(".".join(values).split(".")):
                shared.append(copy.deepcopy(raw))
            return self._plan_resolved(raw, given)

        self._plans[arm] = self._plan(build, self._with_open_keys(overrides))
        if shared:
            self._resolved[family] = shared[0]
        return self._plans[arm]

    def plan_with(
        self, build: Callable[[dict[str, Any]], AnyPlan], overrides: Sequence[Override]
    ) -> AnyPlan:
        """Another command's plan, which `build` makes from the config's plain values."""
        return self._plan(lambda composed: build(resolve(composed)), overrides)

    def _with_open_keys(self, overrides: Sequence[Override]) -> list[Override]:
        """A plug-in's options need no +, since no file can list them."""
        is_open = dict.fromkeys(CLOSED_CHOICES, self.is_stored)
        for one in overrides:
            if one.key in CLOSED_CHOICES:
                is_open[one.key] = one.value not in CLOSED_CHOICES[one.key]
        opened = []
        for one in overrides:
            section, dot, _ = one.choices[0].partition("=")[0].partition(".")
            if dot and is_open.get(section):
                one = Override(one.key, (f"++{one.choices[0]}",))
            opened.append(one)
        return opened

    def _plan(
        self, build: Callable[[DictConfig], AnyPlan], overrides: Sequence[Override]
    ) -> AnyPlan:
        faults: list[str] = []
        try:
            composed = self._compose_job([one.choices[0] for one in overrides])
        except COMPOSE_ERRORS:
            composed, faults = self.compose_what_works(overrides)
        try:
            plan = build(composed)
        except SatlabError as error:
            raise SatlabError(*faults, *error.faults) from None
        if faults:
            raise SatlabError(*faults)
        return plan

    def _compose_job(self, lines: list[str]) -> DictConfig:
        """Hydra takes a fifth of a second, so each choice of groups is composed only once."""
        chosen = tuple(line for line in lines if self._is_choice(line.partition("=")[0]))
        if chosen not in self._composed:
            self._composed[chosen] = pickle.dumps(self.compose(chosen))
        composed: DictConfig = pickle.loads(self._composed[chosen])  # quicker than a deep copy
        values = [parsed(line) for line in lines if line not in chosen]
        ConfigLoaderImpl._apply_overrides_to_config(values, composed)
        return composed

    def _is_choice(self, key: str) -> bool:
        """Hydra is slow to list a group, so it is asked only where there may be other groups."""
        group = key.lstrip("+~").partition("@")[0]
        if group in GROUPS:
            return True
        if "/" not in group and not self._search_path:
            return False
        if group not in self._groups:
            self._groups[group] = bool(self.options(group))
        return self._groups[group]

    def _plan_resolved(self, raw: dict[str, Any], given: Collection[str]) -> RunPlan:
        """`given` has the keys that the user has typed."""
        reference = None
        if "batch.tokens" not in given and not self.is_stored:
            fit_default_batch(raw)
        anchor_plugins(raw.get("arch"), self.config_dir)
        anchor_training_plugins(raw, self.config_dir)
        anchor_data(raw)
        for key, _, target in targets_in(raw):
            if key in given or not self.received:
                remember(target)
        trains = not self.received or self.needs == "training"
        if received := self.received:
            changed = [key for key in given if not key.endswith(".target")]
            keeps_model = not any(key.partition(".")[0] in MODEL_KEYS for key in changed)
            if received.is_run and keeps_model and (received.folder.path / RECORD_FILE).exists():
                config = validate(raw, RunConfig, only=changed)
                return restore_plan(received.folder, config, received.is_trusted)
            if self.needs == "data":
                self._leave_out_model(raw)
            received.vet_plugins(raw, trains)
        faults = fill_vocab_size(raw, self.may_download)
        if isinstance(match := raw.get("match"), dict) and isinstance(match.get("reference"), str):
            try:
                reference = self.reference(match["reference"])
            except SatlabError as error:
                faults += error.faults
        try:
            config = validate(raw, RunConfig)
        except SatlabError as error:
            raise SatlabError(*error.faults, *faults) from None
        if faults or reference is None:
            raise SatlabError(*faults)
        if faults := reference_faults(reference, config):
            raise SatlabError(*faults)
        return make_plan(config, reference, trains)

    def _leave_out_model(self, raw: dict[str, Any]) -> None:
        """The data depends on the model only through a budget in FLOPs."""
        with suppress(KeyError, TypeError):  # Checking the whole config reports it.
            if not raw["budget"]["flops"]:
                raw["match"] |= {"name": "depth", "reference": "vanilla"}
                raw |= {"arch": self.reference("vanilla").model_dump(), "objective": {}}

    def _adopt_base_size(self, composed: DictConfig) -> None:
        """A size that `param.base` names gives its shape, and its rates as the defaults."""
        if isinstance(name := OmegaConf.select(composed, "param.base"), str):
            base = self.size(name, "param.base")
            composed.param.base = base.model_dump(exclude={"preset"})
            for rate in ("adamw_lr", "muon_lr"):
                composed.size.preset[rate] = getattr(base.preset, rate)

    def size(self, name: str, key: str) -> Size:
        """The size that `key` names, as its own file has it."""
        if name not in (known := self.options("size")):
            raise SatlabError(f"{key}={name} is not a size. {choices(name, known)}")
        composed = compose("config", [*self.hydra_overrides, f"size={name}"])
        try:
            return Size.model_validate(resolve(composed.size))
        except ValidationError as error:
            raise SatlabError(*field_faults(error, ("size",))) from None

    def reference(self, name: str) -> Arch:
        """The reference is read from its own file, so that no `arch.*` override reaches it."""
        if name not in self._references:
            if name not in (known := self.options("arch")):
                raise SatlabError(f"match.reference={name} is not an arch. {choices(name, known)}")
            composed = compose("config", [*self.hydra_overrides, f"arch={name}"])
            try:
                self._references[name] = Arch.model_validate(
                    anchor_plugins(resolve(composed.arch), self.config_dir)
                )
            except ValidationError as error:
                faults = (f"In the reference arch {name}, {fault}" for fault in field_faults(error))
                raise SatlabError(*faults) from None
        return self._references[name]

    def options(self, group: str) -> list[str]:
        return self.loader.get_group_options(
            group, config_name="config", overrides=self._search_path
        )

    def compose_what_works(self, overrides: Sequence[Override]) -> tuple[DictConfig, list[str]]:
        """Hydra stops at the first fault, so add one override at a time to find them all."""
        composed = self.compose([])
        lines: list[str] = []
        faults: dict[str, str] = {}
        for override in sorted(overrides, key=lambda one: one.key not in GROUPS):
            if override.key.partition(".")[0] in faults:
                continue  # a field of a group that was not found
            try:
                composed = self.compose([*lines, override.choices[0]])
                lines.append(override.choices[0])
            except COMPOSE_ERRORS as error:
                faults[override.key] = self.explain(override, composed, error)
        return composed, list(faults.values())

    def explain(self, override: Override, composed: DictConfig, error: Exception) -> str:
        key, line = override.key, override.choices[0]
        if key in GROUPS and key not in self.command.groups:
            known = ", ".join(self.command.groups)
            return f"`satlab {self.command.name}` has no choice of {key}. Its groups are {known}."
        if key in GROUPS or key.startswith("hydra/"):
            if override.value not in (options := self.options(key)):
                own = YOUR_OWN.get(key, "")
                return f"{line} is not available. {choices(override.value, options)}{own}"
            if self.is_stored:
                return f"{line} cannot replace a whole section of --config. Set its keys instead."
        elif key not in (keys := list(_keys(OmegaConf.to_container(composed)))):
            section = key.rpartition(".")[0]
            if section in self.command.groups and section != "arch" and not self.is_stored:
                lines = [f"{section}={name}" for name in self.options(section)]
                if owners := [choice for choice in lines if not self.lacks(choice, key)]:
                    return f"{key} does not apply here. It goes with {' or '.join(owners)}."
            if namesakes := [known for known in keys if known.endswith(f".{key.split('.')[-1]}")]:
                return f"Unknown key {key}. Did you mean {namesakes[0]}?"
            siblings = [known for known in keys if known.rpartition(".")[0] == section]
            return f"Unknown key {key}. {suggest(key, siblings or keys)}"
        cause = str(error.__cause__ or error).splitlines()[0]
        return f"{line} cannot be applied: {cause}"


@contextmanager
def composer_for(
    config_file: Path | None,
    config_dir: Path | None = None,
    may_download: bool = False,
    command: Command = TRAIN,
) -> Iterator[Composer]:
    """A composer for satlab's own configs and those in `config_dir`, or for a stored config."""
    READ_BY_COMMAND.clear()
    search_path, replaced = [], []
    if config_dir is not None:
        config_dir = config_dir.expanduser().resolve()
        replaced = replaced_configs(config_dir)
        search_path = [f"hydra.searchpath=[{quoted(f'file://{config_dir}')}]"]
    with own_configs(without=replaced) as folder, _own_hydra(folder):
        if config_file is None:
            yield Composer(command.primary_config, search_path, config_dir, may_download, command)
            return
        if not config_file.expanduser().is_file():
            raise SatlabError(
                f"There is no file {config_file}. --config takes a run's config.yaml."
            )
        stored = lift_config(read_yaml(config_file.expanduser()))
        if not isinstance(stored, dict) or command.own_section not in stored:
            raise SatlabError(
                f"{config_file} is not a run's config.yaml, from `satlab {command.name}`. "
                "For a sweep, use sweep=."
            )
        if "trust_plugins" in stored:  # Only the command line may give it.
            stored["trust_plugins"] = False
        try:
            ConfigStore.instance().store(name=STORED, node=stored)
        except OmegaConfBaseException as error:
            raise SatlabError(f"{config_file} is not a valid config: {summarise(error)}.") from None
        received = ReceivedConfig(config_file.expanduser(), stored)
        yield Composer(STORED, search_path, config_dir, may_download, command, received=received)


@contextmanager
def _own_hydra(folder: Path) -> Iterator[None]:
    """Hydra is global, and the program that calls satlab may be using it too."""
    theirs, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with initialize_config_dir(str(folder), job_name="satlab", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


def read_yaml(path: Path, is_text: IsText = lambda _keys: False) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    try:
        return parse_yaml(content, is_text)
    except yaml.YAMLError as error:
        reason = str(error).replace('in "<byte string>", ', "at ")
        raise SatlabError(f"{path} is not valid YAML in UTF-8: {reason}") from None


def resolve(composed: DictConfig) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    except OmegaConfBaseException as error:
        raise SatlabError(
            f"{error.full_key} cannot be resolved: {str(error).splitlines()[0]}"
        ) from None


def _keys(section: Any, prefix: str = "") -> Iterator[str]:
    for name, value in section.items():
        if name != "preset":
            yield f"{prefix}{name}"
            if isinstance(value, dict):
                yield from _keys(value, f"{prefix}{name}.")
