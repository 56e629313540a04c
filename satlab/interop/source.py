"""Find a Llama or Qwen3 checkpoint, in a folder or on the Hub, and read what it is."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from satlab.data.hub import cached_files, download, fetch_if_there, model_files
from satlab.data.paths import Stamp, stamp
from satlab.errors import SatlabError, summarise
from satlab.files import digest, file_sha256, parse_json
from satlab.spec.shape import Shape

FAMILIES = {"llama": False, "qwen3": True}  # whether each normalises queries and keys
# Settings that change the function. satlab has none of them.
LACKED = ("attention_bias", "mlp_bias", "quantization_config", "rope_interleaved", "auto_map")
CONFIG, GENERATION = "config.json", "generation_config.json"
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Description(NamedTuple):
    shape: Shape
    arch: dict[str, Any]
    imported: dict[str, Any]
    context: int


@dataclass(frozen=True)
class Source:
    path: str  # a folder, or a name on the Hub
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a checkpoint's name, which is a folder, NAME or NAME@REVISION."""
        if (folder := Path(text).expanduser()).is_dir():
            return cls(str(folder.resolve()))
        if folder.exists() or text.startswith(("/", ".", "~")):
            raise SatlabError(
                f"pretrained={text} is not a folder. Give the one that holds config.json and the "
                "weights, or a name on the Hub."
            )
        name, _, revision = text.partition("@")
        return cls(name, revision or None)

    def __str__(self) -> str:
        return f"{self.path}@{self.revision}" if self.revision else self.path

    def read_config(self, fetch: bool = True) -> Description:
        stored = self._read_json(self._config_folder(fetch) / CONFIG)
        if (family := str(stored.get("model_type"))) not in FAMILIES:
            raise self.refusal([f"model_type={family}"])
        if lacked := [key for key in LACKED if stored.get(key)]:
            raise self.refusal(lacked)
        from transformers import AutoConfig  # takes seconds, and knows the defaults and old keys

        try:
            config = AutoConfig.for_model(**stored)
        except Exception as error:  # its validators raise errors of many kinds
            raise SatlabError(
                f"The config.json of {self} is not valid: {summarise(error)}."
            ) from None
        if lacked := _lacked_features(config):
            raise self.refusal(lacked)
        return _describe(config)

    def weight_files(self) -> list[Path]:
        """Every rank asks for them, so a model that is in the cache makes no call to the Hub."""
        folder = self._config_folder(fetch=True)
        is_complete = all((folder / name).is_file() for name in self._weight_names(folder))
        if not is_complete and not Path(self.path).is_dir():
            # The cache names a folder by its commit, which the weights must share with the config.
            folder = download(self.path, folder.name, [WHOLE, INDEX, "model-*.safetensors"])
        names = self._weight_names(folder)
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise SatlabError(
                f"{self} has no {missing[0]}. satlab reads weights as safetensors only, which "
                "Transformers' save_pretrained writes."
            )
        return [folder / name for name in names]

    def end_tokens(self) -> list[int]:
        """As in Transformers, generation_config.json replaces the model's own config."""
        folder = self._config_folder(fetch=True)
        if not Path(self.path).is_dir():
            fetch_if_there(self.path, folder.name, GENERATION)
        name = GENERATION if (folder / GENERATION).is_file() else CONFIG
        ends = self._read_json(folder / name).get("eos_token_id")
        return [
            token
            for token in (ends if isinstance(ends, list) else [ends])
            if isinstance(token, int)
        ]

    def weights_sha256(self) -> str:
        return digest([_sha256(path, stamp(path)) for path in self.weight_files()])

    def refusal(self, features: list[str]) -> SatlabError:
        return SatlabError(
            f"{self} has what satlab lacks: {', '.join(features)}. satlab imports plain Llama and "
            "Qwen3 checkpoints."
        )

    def _config_folder(self, fetch: bool) -> Path:
        if Path(self.path).is_dir():
            return Path(self.path)
        folder = cached_files(self.path, self.revision)
        if not fetch and not (folder and (folder / CONFIG).is_file()):
            raise SatlabError(
                f"The shape of pretrained={self} is not known without the network. "
                "Run `satlab prepare` with that key first."
            )
        return model_files(self.path, self.revision, [CONFIG])

    def _weight_names(self, folder: Path) -> list[str]:
        if not (folder / WHOLE).exists() and (folder / INDEX).exists():
            return sorted(set(self._read_json(folder / INDEX).get("weight_map", {}).values()))
        return [WHOLE]

    def _read_json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(parse_json(path.read_bytes()))
        except FileNotFoundError:
            raise SatlabError(
                f"{self} has no {path.name}, so it is not a Hugging Face model."
            ) from None
        except (ValueError, TypeError) as error:
            raise SatlabError(f"{path} is not a JSON object ({error}). Restore it.") from None


@cache
def _sha256(path: Path, _stamp: Stamp) -> str:
    """A file is hashed once for all the jobs of a sweep."""
    return file_sha256(path)


def _lacked_features(config: Any) -> list[str]:
    rope = config.rope_parameters
    lacks = {
        f"hidden_act={config.hidden_act}": config.hidden_act not in ("silu", "swish"),
        f"rope_type={rope['rope_type']}": rope["rope_type"] not in ("default", "llama3"),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        "sliding_window": getattr(config, "sliding_window", None)
        and set(getattr(config, "layer_types", None) or ()) != {"full_attention"},
    }
    return [feature for feature, is_used in lacks.items() if is_used]


def _describe(config: Any) -> Description:
    width, heads, rope = config.hidden_size, config.num_attention_heads, config.rope_parameters
    stretch = None
    if rope["rope_type"] == "llama3":
        stretch = {
            "factor": rope["factor"],
            "context": rope["original_max_position_embeddings"],
            "slow_turns": rope["low_freq_factor"],
            "fast_turns": rope["high_freq_factor"],
        }
    layers, kv_heads = config.num_hidden_layers, config.num_key_value_heads
    return Description(
        Shape(layers, width, heads, kv_heads, config.intermediate_size),
        arch={"qk_norm": FAMILIES[config.model_type], "rope_base": float(rope["rope_theta"])},
        imported={
            "vocab_size": config.vocab_size,
            "norm_eps": config.rms_norm_eps,
            "head_size": None if config.head_dim * heads == width else config.head_dim,
            "tied_head": config.tie_word_embeddings,
            "rope_stretch": stretch,
        },
        context=config.max_position_embeddings,
    )
