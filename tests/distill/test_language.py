import pytest
import torch
from torch.testing import assert_close

from satlab.checks.causality import audit
from satlab.data.batches import to_batch
from satlab.distill.models.language import language_targets, spliced
from satlab.distill.models.students import build_students
from satlab.distill.spec.students import Students
from satlab.distill.training.memory import check_memory
from satlab.errors import SatlabError
from satlab.evaluation.loss import batch_hidden_states
from satlab.model import LayerSpec, ModelSpec, Transformer
from tests.distill.helpers import plan_of, run_named, shaken, table
from tests.helpers import record_of

FIT = [
    "budget.steps=30",
    "batch.sequences=8",
    "optim.lr=0.01",
    "trainer.precision=32-true",
    "logger=none",
]
SHAPE = Students(
    site="decoder",
    method="alr",
    form="prefix",
    layers=(0, 1),
    slots=12,
    width=16,
    out_width=16,
    hidden=6,
)
TOKENS = torch.randint(1, 50, (2, 13), generator=torch.Generator().manual_seed(0))


def model():
    layers = (
        LayerSpec(d_ff=16),
        LayerSpec(mixer="gated", d_ff=16),
        LayerSpec(d_ff=16, values="selective"),
    )
    return shaken(
        Transformer(ModelSpec(vocab_size=50, d_model=16, heads=2, kv_heads=1, layers=layers))
    )


class Perfect(torch.nn.Module):
    def __init__(self, wanted):
        super().__init__()
        self.within_documents = lambda *_: wanted.target


def test_perfect_students_change_nothing_though_a_later_layer_reads_the_first_values():
    teacher, batch = model(), to_batch(TOKENS.numpy(), None)
    before, targets = batch_hidden_states(teacher, batch), language_targets(teacher, SHAPE, batch)
    with spliced(
        teacher, SHAPE, {n: Perfect(target) for n, target in targets.items()}, SHAPE.layers
    ):
        assert torch.equal(batch_hidden_states(teacher, batch), before)
    with spliced(teacher, SHAPE, shaken(build_students(SHAPE, 0)), [1]):
        assert not torch.allclose(batch_hidden_states(teacher, batch), before)
    assert torch.equal(batch_hidden_states(teacher, batch), before)


def test_a_spliced_model_is_causal_beyond_its_context_and_keeps_documents_apart():
    teacher, documents = model(), (torch.arange(13) >= 5).expand(2, -1)
    with spliced(teacher, SHAPE, shaken(build_students(SHAPE, 0)), SHAPE.layers):
        ours, other = (teacher(t, documents=documents) for t in (TOKENS, TOKENS * documents))
        assert_close(ours[:, 5:], other[:, 5:])
        result = audit(teacher)
    assert result.is_clean and result.length > 3 * SHAPE.slots


def test_a_teachers_weights_count_towards_the_memory(train):
    run = train()
    plan = plan_of("pairs=none", f"run={run}", "student.hidden=2")
    students = plan.students[0].memory().total(1)
    check_memory(plan, students + 8 * record_of(run)["params"])
    with pytest.raises(SatlabError, match="Training them needs"):
        check_memory(plan, students + 3 * record_of(run)["params"])


@pytest.mark.slow
def test_a_runs_layers_are_replaced_and_scored_one_by_one(satlab, train):
    run = train("arch=satformer", "mask_documents=true")
    result = satlab(
        "distill",
        "-m",
        f"run={run}",
        "student.layers=[0,2]",
        "student.hidden=24",
        "control=none,mean",
        *FIT,
    )
    assert result.code == 0, result
    teacher, *rows = table("losses-1")
    assert teacher["loss"] == pytest.approx(record_of(run)["val_loss"], abs=1e-5)
    assert [row["layer replaced"] for row in rows] == ["0", "2", "all of these"] * 2
    assert all(
        row["audit"] == "clean" and row["change"] == row["loss"] - teacher["loss"] != 0
        for row in rows
    )
    assert rows[0]["unexplained"] < rows[3]["unexplained"]
    assert rows[0]["students' parameters"] == 2 * 512 + 513 * 24 + 2 * 24 + 25 * 32
    assert satlab("audit", f"run={run_named('decoder-h24*')}").out.startswith("Clean")

    assert satlab("distill", f"run={run}", "student.context=8", "study=short", *FIT).code == 0
    assert len(table("losses-1", "short")) == 5
    for overrides, message in {
        "student.context=17": "beyond the run's seq_len=16",
        "student.layers=3": "can have 0, 1, 2",
        "student.sites=cross": "one site",
        "student.hidden=1e9": "Lower student.size, student.hidden or student.context",
        "teacher.layers=2": "teacher.layers",
    }.items():
        refused = satlab("distill", f"run={run}", overrides)
        assert refused.code == 2 and message in refused.err, refused
