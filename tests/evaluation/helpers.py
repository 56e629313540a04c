import json
from pathlib import Path

from satlab.data.tokenizers.obtain import fixed_tokenizer
from satlab.evaluation.loaded_model import LoadedModel
from satlab.runs.folder import RunFolder
from satlab.spec import config
from tests.helpers import SHAPE, plan_of, scrambled_model

BYTES = fixed_tokenizer(config.Tokenizer(name="bytes"))


def loaded_model_of(*overrides, model=None, micro=None):
    """A model that is no run, by default a scrambled one in float64, on bytes."""
    settings = plan_of(*SHAPE, *overrides).config
    settings = settings.model_copy(update={"tokenizer": config.Tokenizer(name="bytes")})
    model = model or scrambled_model(*overrides)
    return LoadedModel(model.eval(), settings, "32-true", RunFolder(Path("subject")), micro=micro)


def saved(folder, name):
    return json.loads((folder / f"eval/{name}.json").read_text())
