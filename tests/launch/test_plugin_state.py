from functools import partial

import pytest
from torch.testing import assert_close

from satlab.evaluation.loaded_model import LoadedModel
from satlab.evaluation.splits import measure_loss
from satlab.runs.folder import open_run
from satlab.runtime.world import World
from tests.helpers import assert_similar_run, checkpoint_of, record_of, trace_of
from tests.launch.helpers import job_of, on_ranks
from tests.launch.test_strategies import train_legs
from tests.training.test_plugin_state import ALL_DRAW, OTHERS, OWN, SCHEDULE_FREE, mixer, residual
from tests.training.test_plugins import custom

# Only the first case is the same run on any number of ranks.
CASES = {
    "learning": [
        *SCHEDULE_FREE,
        *residual("Learning", how="nested"),
        *custom("objective", "WarmingObjective", OWN),
    ],
    "each rank apart": OTHERS["changes and draws in every pass"],
    "drawing": [*residual("Drawing"), *ALL_DRAW, "trainer.activation_checkpointing=true"],
    "a cache that fails": [*mixer("WrongCache", how="trained"), "audit=true"],
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_ddp_and_fsdp_resume_and_evaluate_with_the_plug_ins_state(case):
    job = partial(job_of, *CASES[case], "batch.micro=2 data.val_tokens=100")
    pairs = [
        [job(f"trainer={way} study={way}-{every} val_every={every}") for every in (6, 1)]
        for way in ("ddp", "fsdp")
    ]
    legs = [leg for whole, broken in pairs for leg in ((None, whole), (3, broken), (None, broken))]
    on_ranks(2, partial(train_legs, legs))
    alone = job("study=alone val_every=6")
    train_legs([(None, alone)], World())
    for whole, broken in ([own.folder().path for own in pair] for pair in pairs):
        assert trace_of(broken, ["train_loss"]) == trace_of(whole, ["train_loss"])
        assert_close(checkpoint_of(broken)["model"], checkpoint_of(whole)["model"], rtol=0, atol=0)
        evaluated = measure_loss(LoadedModel.of_run(open_run(broken))).details["val_loss"]
        assert evaluated == pytest.approx(record_of(whole)["val_loss"], abs=1e-5)
        assert record_of(whole)["audit"] == record_of(alone.folder().path)["audit"]
        if case == "learning":
            assert_similar_run(whole, alone.folder().path)
