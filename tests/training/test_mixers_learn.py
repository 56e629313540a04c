import math

import numpy as np
import pytest

from satlab.commands.cli import main
from satlab.data.prepare import prepare
from tests.helpers import MIXERS, metrics_of, plan_of, record_of

ALONE = [f"arch.mixers={mixer}" for mixer in MIXERS]
SQUARES = [
    "arch=latin size.layers=16",
    pytest.param("arch=aether size.layers=49", marks=pytest.mark.nightly),
]


@pytest.mark.parametrize("stack", ALONE + SQUARES)
@pytest.mark.slow
def test_the_loss_falls_at_a_toy_size(train, stack):
    folder = train(
        *stack.split(),
        "budget.steps=12",
        "optim.lr=0.01",
        "mask_documents=true",
        "data.val_tokens=256",
        "audit=false",  # The audit's own tests cover every mixer.
    )
    assert record_of(folder)["val_loss"] < math.log(300) - 0.3 < metrics_of(folder)[0]["train_loss"]


@pytest.mark.slow
def test_a_stack_of_all_mixers_beats_token_frequencies_on_the_default_corpus(tmp_path):
    stack = [f"arch.mixers=[{','.join(MIXERS)}]", f"size.layers={len(MIXERS)}", "match=depth"]
    overrides = [*stack, "optim=muon", "budget.steps=130", "data.val_tokens=8192"]
    overrides += [
        "size.d_model=64",
        "size.d_ff=128",
        "seq_len=64",
        "batch.tokens=512",
        "audit=false",
    ]
    assert main(["train", *overrides, "logger=none", f"runs_dir={tmp_path}"]) == 0
    (source,) = prepare(plan_of(*overrides).config).sources
    counts = np.bincount(source.train.read(0, len(source.train)), minlength=2048) + 1
    unigram_loss = -np.log(counts / counts.sum())[source.val.read(1, len(source.val))].mean()
    loss = record_of(next(tmp_path.glob("*/*-seed*")))["val_loss"]
    assert loss < unigram_loss
