from functools import partial

import pytest
from torch.testing import assert_close

from satlab.evaluation import load_model
from satlab.runtime.world import World
from tests.helpers import assert_similar_run, metrics_of, trace_of
from tests.launch.helpers import job_of, on_ranks
from tests.launch.test_strategies import train_legs
from tests.test_parts import NEW, part

# Two ranks do not divide the nine rows of a step, so some rows only fill a micro-batch up.
RECIPE = "budget.steps=4 batch.tokens=144 batch.micro=3 data.val_tokens=100 mask_documents=true"
CASES = {
    "hyper and experts": ["arch=hyper", "arch=moe optim=muon"],
    "the others": [arm for arm in NEW if arm not in ("arch=hyper", "arch=moe")],
    "plug-ins": [
        " ".join([*part("Previous"), *part("OwnValues", how="scaled")]),
        " ".join(part("Routed", loss="by_token", declared="true")),
    ],
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_one_process_ddp_and_fsdp_agree(case):
    recompute = "trainer.activation_checkpointing=true"
    ways = {"one": "batch.micro=9", "ddp": "trainer=ddp", "fsdp": f"trainer=fsdp {recompute}"}
    arms = [
        {way: job_of(RECIPE, arm, own, f"study={way}") for way, own in ways.items()}
        for arm in CASES[case]
    ]
    train_legs([(None, jobs["one"]) for jobs in arms], World())
    legs = [(last, t[way]) for t in arms for way in ("ddp", "fsdp") for last in (2, None)]
    on_ranks(2, partial(train_legs, legs))
    for jobs in arms:
        single, *spread = (job.folder().path for job in jobs.values())
        assert len(trace_of(single)) == 4
        for folder in spread:
            assert_similar_run(
                folder, single, 5e-3 if jobs["one"].plan.config.optim.momentum else 1e-4
            )
            assert_close(*(dict(load_model(own).named_buffers()) for own in (folder, single)))
            ours, theirs = (metrics_of(own)[-1] for own in (folder, single))
            for key in (key for key in theirs if key.startswith("parts")):
                assert ours[key] == pytest.approx(theirs[key], abs=1e-4)
