"""Load a stored run's model and data."""

from pathlib import Path

import torch

from satlab.data.cache import find_prepared
from satlab.data.corpus import Corpus
from satlab.data.prepare import prepare
from satlab.errors import SatlabError
from satlab.model import ModelSpec, Transformer
from satlab.runs.folder import REMEDY, RunFolder, open_run
from satlab.runs.plugins import with_sources
from satlab.runs.record import RunRecord
from satlab.runtime.checkpoints import load_latest
from satlab.spec.config import RunConfig


def load_model(run: str | Path, *, trust_plugins: bool = False) -> Transformer:
    """The model of a run folder at its newest checkpoint, on the CPU.

    `trust_plugins` lets it run the folder's copy of a plug-in whose source has changed or moved.
    """
    folder = open_run(run)
    return load_newest(folder, folder.read_record(), trust_plugins)[0]


def load_newest(
    folder: RunFolder, record: RunRecord, trust_plugins: bool
) -> tuple[Transformer, int]:
    checkpoint = load_latest(folder.checkpoints)
    if record.status == "finished" and (checkpoint is None or checkpoint.step != record.steps):
        raise SatlabError(f"The final checkpoint of {folder.path} is missing or damaged. {REMEDY}")
    if checkpoint is None:
        remedy = (
            "Train with a lower optim.lr." if record.status == "diverged" else "Resume it first."
        )
        raise SatlabError(f"{folder.path} has no checkpoint, and is {record.status}. {remedy}")
    checkpoint.check_owner(folder, record)
    spec = with_sources(ModelSpec.from_dict(checkpoint.metadata["spec"]), folder, trust_plugins)
    # A plug-in may hold tensors that no checkpoint does, so it is built for real.
    with torch.device("cpu" if spec.plugins else "meta"):
        model = Transformer(spec, record.seed)
    model.load_state_dict(checkpoint.weights(), assign=True)
    return model.eval(), checkpoint.step


def corpus_of(config: RunConfig, record: RunRecord) -> Corpus:
    corpus = find_prepared(config, record.data_fingerprint) or prepare(config)
    if corpus.val_fingerprint != record.val_fingerprint:
        sources = "; ".join(source.origin for source in record.data_sources.values())
        raise SatlabError(
            f"The run's data ({record.data_fingerprint}) is not in the cache, and preparing it "
            f"here gives other tokens. The run read {sources}, with Python "
            f"{record.libraries['python']}. Restore that, or point cache_dir at a copy of the "
            "run's cache."
        )
    return corpus
