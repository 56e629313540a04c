from functools import partial

import pytest
from torch.testing import assert_close

from satlab.errors import SatlabError
from satlab.evaluation import load_model
from satlab.launch.run import train_run
from satlab.runtime.world import World
from tests.helpers import assert_similar_run, metrics_of, trace_of
from tests.launch.helpers import job_of, on_ranks
from tests.launch.test_strategies import train_legs
from tests.test_examples import MTP
from tests.training.test_plugins import callback, custom

RECIPE = "budget.steps=9 batch.micro=2 mask_documents=true data.val_tokens=100"
CASES = {
    "RAdam, an objective and a callback": [
        *custom("optim", "RAdam", "torch.optim", lr=1e-2),
        *MTP,
        *callback("Counting"),
    ],
    "nested state": custom("optim", "OddState", lr=0.05),
    "factored state": custom("optim", "Factored", lr=1e-3),
    "Muon and an objective": ["optim=muon", *MTP],
}
REFUSED = {"LocalNorm": "sharding would change", "Decomposing": "does not work on FSDP"}


def refuse(refused, world):
    for job, message in refused:
        with pytest.raises(SatlabError, match=message):
            train_run(job, world)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_plug_ins_agree_resume_and_move_under_ddp_and_fsdp(case):
    job = partial(job_of, RECIPE, *CASES[case])
    single, moved = job("study=one"), job("study=moved")
    train_legs([(None, single), (2, moved)], World())
    legs = [(5, job("study=moved trainer=fsdp")), (None, job("study=moved trainer=ddp"))]
    pairs = [
        [job(f"trainer={way} study={way}-{kind}") for kind in ("whole", "broken")]
        for way in ("ddp", "fsdp")
    ]
    for whole, broken in pairs:
        legs += [(None, whole), (4, broken), (None, broken)]
    on_ranks(2, partial(train_legs, legs))

    tolerance = 5e-3 if "Muon" in case else 1e-4
    assert_similar_run(moved.folder().path, single.folder().path, tolerance)
    for whole, broken in ([job.folder().path for job in pair] for pair in pairs):
        assert_similar_run(whole, single.folder().path, tolerance)
        assert trace_of(broken) == trace_of(whole)
        assert_close(
            load_model(broken).state_dict(), load_model(whole).state_dict(), rtol=0, atol=0
        )
        if "callback" in case:
            last = metrics_of(broken)[-1]
            assert (last["seen/steps"], last["seen/rank"]) == (9, 0.5)
            assert last["seen/grad_norm"] == pytest.approx(last["grad_norm"])


@pytest.mark.slow
def test_fsdp_refuses_an_optimiser_that_needs_whole_tensors():
    refused = [(job_of(*custom("optim", k), "trainer=fsdp"), text) for k, text in REFUSED.items()]
    on_ranks(2, partial(refuse, refused))
    assert not any(job.record() for job, _ in refused)
