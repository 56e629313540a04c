import json
import shutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from unittest.mock import patch

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.testing import assert_close

from satlab.evaluation import load_model
from satlab.kernels import flex
from satlab.launch.run import train_run
from satlab.model import Transformer
from satlab.runtime.checkpoints import Draft, load_step
from satlab.runtime.signals import stop
from satlab.runtime.world import World
from satlab.spec.layout import choose_layout
from satlab.spec.model import UNSCORED
from satlab.training.figures import FigureReader
from satlab.training.module import TrainingModule
from satlab.training.saving import Saver
from satlab.training.sharding import local, sharded_transformer, whole
from tests.helpers import (
    ARCHS,
    ROOT,
    assert_same_run,
    assert_similar_run,
    checkpoint_of,
    metrics_of,
    nightly_but,
    plan_of,
    record_of,
)
from tests.kernels.helpers import kernels_on_cpu
from tests.launch.helpers import OWN_DATA, job_of, on_ranks, train_each
from tests.test_examples import MTP

RECIPE = "budget.steps=20 batch.micro=2 optim.clip=0.25 mask_documents=true val_every=10"
SPANS = "size.d_model=32 size.heads=2 arch.window=6 arch.block=4 arch.top_blocks=2"
LATIN = f"arch=latin size.layers=4 {SPANS}"
GROWN = "param=completep param.base={d_model:16,layers:2}"
EVERY_ARCH = [
    *(f"arch={arch}" for arch in ARCHS),
    LATIN,
    f"arch=aether size.layers=7 {SPANS}",
]


def train_three_ways(variants, ranks=2):
    """For each variant, the folders of one process, DDP and FSDP."""
    single, ddp, fsdp = (
        [job_of(RECIPE, own, f"trainer={way}", f"study={way}") for own in variants]
        for way in ("auto", "ddp", "fsdp")
    )
    train_each(single, World())
    on_ranks(ranks, partial(train_each, ddp + fsdp))
    return [[job.folder().path for job in jobs] for jobs in zip(single, ddp, fsdp, strict=True)]


@pytest.mark.parametrize(
    "variants",
    [
        pytest.param(
            ["arch=satformer optim=muon", "optim=adamw"], marks=pytest.mark.ci, id="short"
        ),
        pytest.param([f"arch=satformer {GROWN}", f"arch=attnres {GROWN}"], id="completep"),
        pytest.param(
            [
                *(f"arch={arch} optim=muon" for arch in ("resformer", "san")),
                "arch=san_ffn optim=adamw",
                f"{LATIN} arch.values=selective optim=adamw",
                f"{EVERY_ARCH[-1]} optim=muon",
            ],
            id="the other architectures",
        ),
    ],
)
@pytest.mark.slow
def test_one_process_ddp_and_fsdp_agree(variants):
    for variant, (single, *spread) in zip(variants, train_three_ways(variants), strict=True):
        tolerance = 5e-3 if "muon" in variant else 1e-4
        assert min(record["grad_norm"] for record in metrics_of(single)) > 0.25  # always clipped
        for folder, strategy in zip(spread, ("ddp", "fsdp"), strict=True):
            assert record_of(folder)["hardware"]["strategy"] == strategy
            assert_similar_run(folder, single, tolerance)
            ours, theirs = metrics_of(folder)[-1], metrics_of(single)[-1]
            gates = [key for key in theirs if key.startswith("gates/") and "shut" not in key]
            assert [ours[k] for k in gates] == pytest.approx([theirs[k] for k in gates], abs=1e-3)
            # The reloaded model has one matrix for embedding and head, and it is the same one.
            weights = load_model(folder).state_dict()
            assert_close(weights, checkpoint_of(single)["model"], rtol=0, atol=10 * tolerance)


@pytest.mark.slow
def test_three_ranks_share_eight_sequences_with_recomputation():
    options = "arch=resformer optim=muon budget.steps=5 batch.micro=null z_loss=0.01"
    plain = job_of(RECIPE, options, "study=plain")
    train_each([plain], World())
    (folders,) = train_three_ways([f"{options} trainer.activation_checkpointing=true"], ranks=3)
    for folder in folders:
        assert_similar_run(folder, plain.folder().path)


@pytest.mark.slow
def test_an_objective_ignores_the_rows_that_fill_up_three_ranks():
    ((single, *spread),) = train_three_ways([" ".join([*MTP, "budget.steps=9"])], ranks=3)
    for folder in spread:
        assert_similar_run(folder, single)
        ours, theirs = (metrics_of(own)[-1]["objective_loss"] for own in (folder, single))
        assert ours == pytest.approx(theirs, abs=1e-4)


def train_compiled(backend, jobs, world):
    with patch.object(torch, "compile", partial(torch.compile, backend=backend)):
        for job in jobs:
            torch.compiler.reset()
            torch._dynamo.utils.counters.clear()
            train_run(job, world)
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
            assert not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.parametrize("backend", nightly_but(["aot_eager"], ["aot_eager", "inductor"]))
@pytest.mark.slow
def test_compiling_and_recomputing_change_no_result(backend):
    options = f"{RECIPE} arch=satformer optim=muon budget.steps=4"
    plain = job_of(options)
    train_each([plain], World())
    options += " trainer.compile=true trainer.activation_checkpointing=true"
    jobs = [job_of(options, f"trainer={way}", f"study={way}") for way in ("ddp", "fsdp")]
    on_ranks(2, partial(train_compiled, backend, jobs))
    for job in jobs:
        assert_similar_run(job.folder().path, plain.folder().path)


def train_with_kernels(jobs, world):
    """torch's own FlexAttention, and the scan as the operator that a GPU runs."""
    with (
        kernels_on_cpu(),
        patch.object(flex, "flex_attention", flex_attention.flex_attention),
        patch.object(flex_attention, "_validate_device", lambda *_: None),
    ):
        train_compiled("aot_eager", jobs, world)


@pytest.mark.slow
@pytest.mark.parametrize("way", nightly_but(["fsdp"], ["ddp", "fsdp"]))
def test_the_fast_kernels_change_no_result_compiled_under_ddp_and_fsdp(way):
    options = f"{RECIPE} {LATIN} arch.values=selective optim=muon budget.steps=4"
    plain = job_of(options)
    train_each([plain], World())
    options += " trainer.compile=true trainer.activation_checkpointing=true"
    job = job_of(options, f"trainer={way}", f"study={way}")
    on_ranks(2, partial(train_with_kernels, [job]))
    assert sorted(job.record().kernels.values()) == [["fla"], ["flex"], ["flex"], ["flex"]]
    assert_similar_run(job.folder().path, plain.folder().path)


def hold_back_a_shard(job, world):
    release, write, read = Event(), Draft.write, FigureReader.read

    def write_late(self, content, rank, shards):
        if (self.step, rank) == (2, 1):
            assert release.wait(200)
        write(self, content, rank, shards)

    def look(self, step):
        if step == 6:
            assert not list(job.folder().checkpoints.glob("step-*"))
            assert job.record().checkpoint_step == 0
            world.wait_for_all()
            release.set()
        read(self, step)

    with (
        patch.object(Draft, "write", write_late),
        patch.object(FigureReader, "read", look),
        patch.object(Saver, "is_scheduled", lambda self, step: step == 2),
    ):
        train_run(job, world)


@pytest.mark.slow
def test_a_sharded_checkpoint_is_named_only_when_its_slowest_shard_is_written():
    job = job_of("budget.steps=9 trainer=fsdp")
    on_ranks(2, partial(hold_back_a_shard, job))
    assert [load_step(job.folder().checkpoints, step).step for step in (2, 9)] == [2, 9]


def check_shards(jobs, world):
    """In bf16. What each rank holds after a step, and the angles that its blocks were given."""
    held, save, angles = [], TrainingModule.save, []

    def note_held(self, in_background):
        state = [tensor for own in self.optimizer.state.values() for tensor in own.values()]
        tensors = [*self.parameters(), *state]
        held.append(sum(local(tensor).untyped_storage().nbytes() for tensor in tensors))
        save(self, in_background)

    def watch_blocks(self):
        note = lambda _, inputs: angles.append(inputs[1].cos[-1, 0])  # noqa: E731
        self.model.blocks[-1].mixer.register_forward_pre_hook(note)

    with (
        patch.object(TrainingModule, "save", note_held),
        patch.object(TrainingModule, "on_fit_start", watch_blocks),
    ):
        train_each(jobs, world)
    assert held[1] / held[0] == pytest.approx(0.5, abs=0.01)
    exact = (511 * 10_000.0 ** (-torch.arange(0, 8, 2, dtype=torch.float64) / 8)).cos()
    assert_close(angles[0].double(), exact, rtol=0, atol=1e-6)
    assert any(torch.equal(tensor, angles[0]) for tensor in angles[len(angles) // 2 :])


def check_init(specs, world):
    torch.use_deterministic_algorithms(True)  # fills new storage with NaN
    layout = choose_layout(plan_of(*OWN_DATA, "trainer=fsdp"), False, 2, 1, 1e9)
    for spec in specs:
        model = sharded_transformer(spec, 7, layout, world.device)
        expected = Transformer(spec, 7)
        for named in (Transformer.named_parameters, Transformer.named_buffers):
            ours = {name: whole(tensor) for name, tensor in named(model)}
            assert_close(ours, dict(named(expected)), rtol=0, atol=0)
    torch.use_deterministic_algorithms(False)


def check_both(jobs, specs, world):
    check_shards(jobs, world)
    check_init(specs, world)


@pytest.mark.slow
def test_fsdp_holds_half_the_state_and_starts_from_the_same_weights():
    options = "budget.steps=1 trainer.precision=bf16-mixed seq_len=512 batch.tokens=1024"
    jobs = [job_of(options, f"trainer={way}", f"study={way}") for way in ("ddp", "fsdp")]
    plugin = f"+arch.plugins.own.target={ROOT}/tests/launch/plugin.py:Scaled arch.ffn=own"
    specs = [plan_of(*OWN_DATA, arch).model for arch in (*EVERY_ARCH, plugin)]
    on_ranks(2, partial(check_both, jobs, specs))
    sizes = [file.stat().st_size for file in jobs[1].folder().path.glob("checkpoints/*/*")]
    single = next(jobs[0].folder().path.glob("checkpoints/*")).stat().st_size
    assert len(sizes) == 2
    assert max(sizes) < 0.6 * single


def train_until(last, job, world):
    """Notes each step's samples. The signal reaches only the last rank."""
    training_step, read = TrainingModule.training_step, FigureReader.read

    def noting(self, batch):
        with (job.study / f"samples{world.rank}").open("a") as file:
            for micro in batch.micro_batches:
                for inputs, targets in zip(micro.inputs.tolist(), micro.targets, strict=True):
                    if (targets != UNSCORED).any():
                        file.write(json.dumps([self.step, inputs]) + "\n")
        return training_step(self, batch)

    def stopping(self, step):
        if step == last and world.rank == world.size - 1:
            signal.raise_signal(signal.SIGTERM)
        read(self, step)

    with (
        stop.listening(),
        patch.object(TrainingModule, "training_step", noting),
        patch.multiple(FigureReader, read=stopping, seconds_between_reads=0),
    ):
        assert train_run(job, world) == ("interrupted" if last else "finished")
    assert job.record().step == (last or job.plan.steps) or not world.is_leader


def stop_between_reads(job, world):
    is_due = FigureReader.is_due

    def signalled(self, step):
        if (step, world.rank) == (7, 1):
            signal.raise_signal(signal.SIGTERM)
        return is_due(self, step)

    with patch.multiple(FigureReader, is_due=signalled, seconds_between_reads=600):
        counting = patch.object(World, "gather", autospec=True, side_effect=World.gather)
        with stop.listening(), counting as gather:
            assert train_run(job, world) == "interrupted"
        assert 0 < gather.call_count < 25  # fewer than the steps, each of which would wait
        assert not world.is_leader or job.record().checkpoint_step == 25
    world.wait_for_all()
    train_run(job, world)


@pytest.mark.slow
def test_one_ranks_signal_stops_all_at_the_next_reading_and_the_run_resumes_exactly():
    options = "budget.steps=40 val_every=40 mask_documents=true log_every=1"
    alone = job_of(options, "study=alone")
    unbroken, broken = (job_of(options, "trainer=ddp", f"study={name}") for name in "ab")
    train_each([alone], World())
    on_ranks(2, partial(train_each, [unbroken]))
    on_ranks(2, partial(stop_between_reads, broken))
    assert_same_run(broken.folder().path, unbroken.folder().path)
    assert_similar_run(unbroken.folder().path, alone.folder().path)


def train_legs(legs, world):
    for last, job in legs:
        train_until(last, job, world)
        world.wait_for_all()


def samples_of(job):
    return sorted(line for f in job.study.glob("samples*") for line in f.read_text().splitlines())


@pytest.mark.slow
def test_a_run_moves_between_one_process_fsdp_and_ddp():
    job = partial(job_of, RECIPE, "arch=resformer optim=muon")  # with AdamW's state too
    unbroken, moved = job("study=unbroken"), job()
    sharded = [job("trainer=fsdp", f"study={study}") for study in ("whole", "broken")]
    train_legs([(None, unbroken), (4, moved)], World())
    legs = [(8, job("trainer=fsdp")), (12, job("trainer=ddp batch.micro=1"))]
    legs += [(16, job("trainer=fsdp batch.micro=4"))]
    legs += [(None, sharded[0]), (7, sharded[1]), (None, sharded[1])]
    on_ranks(2, partial(train_legs, legs))
    train_until(None, moved, World())

    assert samples_of(moved) == samples_of(unbroken)
    assert len(samples_of(moved)) == 20 * 8
    assert_similar_run(moved.folder().path, unbroken.folder().path)
    assert [machine["strategy"] for machine in moved.record().resumed_on] == ["fsdp", "ddp"]
    assert_same_run(sharded[1].folder().path, sharded[0].folder().path)


@pytest.mark.slow
def test_a_damaged_shard_is_named_and_the_checkpoint_before_it_used(capsys):
    options = "budget.steps=9 checkpoint.every_steps=3 trainer=fsdp"
    unbroken, job = job_of(options, "study=unbroken"), job_of(options)
    on_ranks(2, partial(train_legs, [(None, unbroken), (6, job)]))
    for name, damage in {"lost": Path.unlink, "cut": lambda f: f.write_bytes(b"PK")}.items():
        config = job.plan.config.model_copy(update={"study": name})
        copy = replace(job, plan=replace(job.plan, config=config))
        shutil.copytree(job.study, copy.study)
        damage(copy.folder().checkpoints / "step-00000006/shard-00001.pt")
        train_run(copy, World())
        assert "step-00000006, which is damaged.\nFrom step 3" in capsys.readouterr().out
        assert_similar_run(copy.folder().path, unbroken.folder().path)
        assert sorted(path.name for path in copy.folder().checkpoints.iterdir()) == [
            "step-00000006.pt",
            "step-00000009.pt",
        ]


@pytest.mark.parametrize(
    ("options", "devices", "nodes", "gb", "expected"),
    [
        ("size=130m", 1, 1, 80, ("single", 1, False)),
        ("size=1.3b", 8, 1, 80, ("ddp", 1, False)),
        ("size=1.3b", 8, 1, 40, ("fsdp", 8, False)),
        ("size=1.3b", 8, 4, 40, ("fsdp", 8, False)),
        ("size=1.3b", 1, 4, 40, ("fsdp", 4, False)),
        ("size=1.3b", 8, 1, 12, ("fsdp", 8, True)),
        ("size=1.3b trainer=ddp", 8, 1, 40, ("ddp", 1, True)),
    ],
)
def test_auto_takes_the_fastest_layout_that_fits(options, devices, nodes, gb, expected):
    plan = plan_of(options)
    layout = choose_layout(plan, True, devices, nodes, gb * 1e9)
    assert (layout.strategy, layout.shards, layout.recompute) == expected
    assert layout.ranks * layout.micro * layout.accumulation == plan.config.batch_sequences
    assert layout.memory.total(layout.micro) < gb * 1e9
