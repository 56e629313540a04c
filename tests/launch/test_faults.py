import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch

from satlab.errors import SatlabError
from satlab.launch.language_model import LanguageModelSetup
from satlab.launch.run import train_run
from satlab.runtime import meeting
from satlab.runtime.checkpoints import load_latest
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.world import World
from satlab.training.module import TrainingModule
from tests.helpers import (
    ROOT,
    assert_same_run,
    assert_similar_run,
    contents_of,
    crash,
    metrics_of,
    press_ctrl_c,
    record_of,
)
from tests.launch.helpers import (
    OWN_DATA,
    SATLAB,
    free_port,
    job_of,
    only_run,
    started,
    wait_for_training,
    wait_until,
)

ENDLESS = [*OWN_DATA, "budget.steps=100000", "audit=false"]
PLUGIN = [f"+arch.plugins.own.target={ROOT}/tests/launch/plugin.py:Scaled", "arch.ffn=own"]


def train_alone(job, folder):
    os.chdir(folder)
    torch.set_num_threads(1)
    train_run(job, World())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kills", "steps", "least_during_saves"),
    [pytest.param(2, 90, 0, marks=pytest.mark.ci), (20, 150, 3)],
)
def test_kills_leave_no_trace(satlab, kills, steps, least_during_saves):
    # Forked from a server that has done the imports, or starting would take most of the time.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([LanguageModelSetup.__module__, __name__])
    options = f"arch=satformer optim=muon budget.steps={steps} checkpoint.every_steps=2 log_every=3"
    unbroken, job = (job_of(options, "val_every=30", f"study={s}") for s in ("whole", "default"))
    folder, moments, during_saves = job.folder(), random.Random(0), 0

    def start(job):
        process = processes.Process(target=train_alone, args=(job, Path.cwd()))
        process.start()
        return process

    def drafts():
        return set(folder.checkpoints.glob("*.partial"))

    for kill in range(kills):
        left, saved = drafts(), job.record().checkpoint_step if kill else 0
        process = start(job)
        if kill % 4 == 3:  # as it starts
            time.sleep(moments.uniform(0, 0.3))
        else:
            wait_until(lambda at=saved: job.record() and job.record().checkpoint_step > at)
            time.sleep(moments.uniform(0, 0.1))
            while kill % 2 == 0 and not drafts() - left:
                assert process.is_alive()
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_saves += bool(drafts() - left)
    assert during_saves >= least_during_saves
    assert " dead " in satlab("status").out
    for own in (job, unbroken):
        start(own).join()
    assert_same_run(folder.path, unbroken.folder().path)
    assert [record["step"] for record in metrics_of(folder.path)] == [1, *range(3, steps + 1, 3)]
    assert not drafts()


def workers_of(process):
    children = psutil.Process(process.pid).children()
    return sorted(children, key=lambda child: (child.create_time(), child.pid))


@pytest.mark.slow
def test_ctrl_c_saves_on_all_ranks_and_a_killed_parent_takes_its_ranks_along(satlab):
    command = [*SATLAB, "train", *ENDLESS, "trainer=fsdp", "trainer.devices=2"]
    with started(*command, start_new_session=True) as process:
        folder = wait_for_training()
        assert f"pid {workers_of(process)[0].pid} on" in satlab("status").out
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        output = process.communicate(timeout=60)[0]
    record = record_of(folder)
    assert (process.returncode, record["status"]) == (130, "interrupted"), output
    assert len(list(folder.glob(f"checkpoints/step-{record['step']:08d}/*.pt"))) == 2
    assert metrics_of(folder)[-1]["step"] == record["step"]

    with started(*command) as process:
        wait_until(lambda: len(metrics_of(folder)) > record["step"])
        workers = workers_of(process)
        process.kill()
        wait_until(lambda: " dead " in satlab("status").out, seconds=30)
    wait_until(lambda: all(not w.is_running() or w.status() == "zombie" for w in workers), 30)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("error", "a fault on one rank"),
        ("kill", "rank 1 was ended by SIGKILL"),
    ],
)
@pytest.mark.slow
def test_a_rank_that_dies_ends_the_job_and_is_named(fault, said):
    with started(*SATLAB, "train", *ENDLESS, *PLUGIN, "trainer.devices=2") as process:
        folder, worker = wait_for_training(), workers_of(process)[1]
        worker.kill() if fault == "kill" else Path(f"fail-{worker.pid}").touch()
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 1
    assert said in output
    assert output.count("Traceback") == (fault == "error")
    assert record_of(folder)["status"] == "failed"
    assert ("Rank 1 failed: ValueError" in record_of(folder)["reason"]) == (fault == "error")


def start_nodes(stack, devices, *overrides):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += [f"--nproc-per-node={devices}", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = ([*torchrun, f"--node-rank={n}", *SATLAB[1:], "train", *overrides] for n in (0, 1))
    return [stack.enter_context(started(*command, env=environment)) for command in commands]


@pytest.mark.slow
def test_two_torchrun_nodes_train_one_run_with_hybrid_sharding(satlab):
    options = [*OWN_DATA, "arch=satformer", "optim=muon", "batch.micro=1", "mask_documents=true"]
    assert satlab("train", *options, "study=one").code == 0
    with ExitStack() as stack:
        nodes = start_nodes(stack, 2, *options, "trainer=fsdp")
        first, second = (node.communicate(timeout=300)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], first + second
    assert "FSDP over 4 ranks on 2 nodes, sharded within each node" in first
    assert "loss" not in second
    assert_similar_run(only_run(), only_run("one"))
    assert len(list(only_run().glob("checkpoints/*/*.pt"))) == 2


@pytest.mark.nightly
def test_a_node_that_goes_silent_ends_the_job_within_a_minute():
    with ExitStack() as stack:
        first, second = start_nodes(stack, 1, *ENDLESS)
        folder = wait_for_training()
        workers_of(second)[0].suspend()  # its sockets stay open, as those of a lost node do
        output = first.communicate(timeout=60)[0]
    assert "Rank 1 has stopped answering" in output
    assert first.returncode
    assert record_of(folder)["status"] == "failed"


def test_running_out_of_memory_names_the_ways_out(satlab, monkeypatch):
    monkeypatch.setattr(TrainingModule, "training_step", lambda self, batch: torch.empty(2**50))
    result = satlab("train", *OWN_DATA)
    assert result.code == 2
    assert all(way in result.err for way in ("batch.micro=8", "activation_checkpointing", "fsdp"))
    assert "Out of memory" in record_of(only_run())["reason"]


def test_a_full_disk_during_a_save_loses_no_earlier_checkpoint(satlab, after_step):
    options = [*OWN_DATA, "checkpoint.every_steps=2", "checkpoint.keep=1"]
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), {}

    def fill_disk():
        wait_until((only_run() / "checkpoints/step-00000002.pt").exists)
        before.update(contents_of(only_run() / "checkpoints"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    after_step(4, fill_disk)
    try:
        result = satlab("train", *options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "step 4 could not be saved" in result.err
    assert len(before) == 1
    assert contents_of(only_run() / "checkpoints") == before
    assert "From step 2" in satlab("train", *options).out
    satlab("train", *options, "study=unbroken")
    assert_same_run(only_run(), only_run("unbroken"))


def test_a_job_whose_claim_is_taken_writes_nothing_more(satlab, after_step):
    before = {}

    def take_over():  # as a job does on a file system whose locks hold on one node only
        next(Path("runs/default/.locks").glob("*.owner")).write_text("pid 1 on another\n")
        before.update(contents_of(only_run()))

    after_step(3, take_over)
    assert "pid 1 on another" in satlab("train", *OWN_DATA).err
    assert contents_of(only_run()) == before


@pytest.mark.slow
def test_training_outlives_wandbs_service():
    options = ["-m", "seed=0,1", "logger=wandb", "budget.steps=150"]
    with started(*SATLAB, "train", *OWN_DATA, *options) as process:
        wait_for_training()
        (service,) = (child for child in workers_of(process) if "wandb-core" in child.name())
        service.kill()
        output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    assert output.count("W&B has stopped") == output.count("wandb sync") == 1
    assert [len(metrics_of(run)) for run in Path("runs/default").glob("*-seed*")] == [150, 150]


def test_a_rank_that_never_arrives_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(meeting, "ARRIVAL_SECONDS", 1)
    with pytest.raises(SatlabError, match="did not all reach"):
        World.join(RankInfo(size=2, local_size=2, meeting=f"file://{Path.cwd()}/meeting"))


@pytest.mark.slow
def test_a_rank_that_exits_during_a_heartbeat_is_not_aborted():
    script = """
import time
from satlab.runtime import watchdog
from satlab.runtime.rank_info import RankInfo

class SlowStore:
    def check(self, keys):
        print("beat", end=" ", flush=True)
        time.sleep(0.3)
        print("done", end=" ", flush=True)

    def add(self, key, amount):
        return 0

watchdog.Watchdog(SlowStore(), RankInfo())
time.sleep(0.1)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["beat", "done"]


def test_a_compiler_that_the_signal_has_ended_is_no_failure(satlab, after_step):
    after_step(2, lambda: (press_ctrl_c(), crash()))
    assert satlab("train", *OWN_DATA).code == 130
    assert record_of(only_run())["status"] == "interrupted"


def test_no_flipped_bit_in_a_checkpoints_index_blocks_the_one_before(satlab):
    satlab("train", *OWN_DATA, "checkpoint.every_steps=3", "size.layers=1")
    newest = only_run() / "checkpoints/step-00000006.pt"
    content, steps = newest.read_bytes(), set()
    for at in range(content.rfind(b"PK\x01\x02"), len(content)):
        newest.write_bytes(content[:at] + bytes([content[at] ^ 0x80]) + content[at + 1 :])
        steps.add(load_latest(newest.parent).step)
    assert steps == {3, 6}  # some bits, such as a file's date, mean nothing


SEEN_BY_BOTH_THREADS = """
import os, threading, time
import torch.distributed as dist
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.watchdog import FAULT, Watchdog

def record_slowly(fault):
    recording.set()
    time.sleep(0.5)
    print("recorded:", fault, flush=True)

store, recording = dist.HashStore(), threading.Event()
watchdog = Watchdog(store, RankInfo())
watchdog.on_fault = record_slowly
store.set(FAULT, "Rank 1 failed")
recording.wait()
watchdog.announce(dist.DistError("connection closed"))
os._exit(1)
"""


@pytest.mark.slow
def test_the_main_thread_does_not_exit_while_the_watchdog_records_a_fault():
    command = [sys.executable, "-c", SEEN_BY_BOTH_THREADS]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (1, "recorded: Rank 1 failed\n"), ended.stderr
