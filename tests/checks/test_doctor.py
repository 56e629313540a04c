import json
import os
import shutil
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from satlab.checks.doctor import finding, kernels, storage
from satlab.kernels.slots import GPU_KERNELS
from satlab.model.kernels import Kernels
from satlab.runtime import partitions
from satlab.runtime.rank_info import RankInfo
from tests.helpers import SHAPE, crash, plan_of
from tests.kernels.helpers import kernels_on_cpu
from tests.launch.helpers import free_port


def examined(satlab, *arguments):
    result = satlab("doctor", "format=json", *arguments)
    report = json.loads(result.out)
    assert report["ok"] == (result.code == 0)
    assert all(line["cure"] for line in report["checks"] if line["status"] in ("warn", "fail"))
    return result.code, {line["check"]: line for line in report["checks"]}


@pytest.mark.slow
def test_a_sound_machine_passes_and_nothing_is_left_behind(satlab):
    code, checks = examined(satlab, "runs_dir=not/yet")
    assert code == 0
    for name in ("driver", "kernel: attention", "kernel: loss", "collectives", "locks", "steps"):
        assert checks[name]["status"] == "ok"
    assert checks["steps"]["facts"]["tokens_per_second"] > 0
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_steps_that_fail_are_a_failed_line(satlab):
    code, checks = examined(satlab, "checks=steps", "data=files", "data.path=missing.txt")
    assert (code, "missing.txt" in checks["steps"]["detail"]) == (1, True)


def test_storage_that_is_full_or_without_locks_fails(satlab, monkeypatch):
    assert examined(satlab, "checks=storage")[0] == 0
    assert not list(Path().iterdir())
    usage = namedtuple("Usage", "free")(10 * 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(storage, "holder", lambda *_: None)
    code, checks = examined(satlab, "checks=storage", "size=1.3b")
    assert (code, checks["space"]["status"], checks["locks"]["status"]) == (1, "fail", "fail")


def test_locks_that_hold_on_one_node_only_are_a_warning(satlab, monkeypatch):
    mount = namedtuple("Mount", "mountpoint fstype opts")
    mounts = [mount("/", "ext4", "rw"), mount(str(Path.cwd()), "lustre", "rw,localflock")]
    monkeypatch.setattr(storage.psutil, "disk_partitions", lambda all: mounts)
    assert "localflock" in examined(satlab, "checks=storage")[1]["locks"]["detail"]


def test_a_runs_dir_that_cannot_be_written_fails(satlab):
    Path("file").touch()
    code, checks = examined(satlab, "checks=storage", "runs_dir=file/runs")
    assert (code, list(checks)) == (1, ["runs_dir"])


def test_a_default_partition_without_gpus_is_pointed_out(satlab, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(partitions, "slurm", lambda *command: "cpu* (null)\nh100 gpu:8\n")
    result = satlab("doctor", "checks=slurm")
    assert (result.code, "hydra.launcher.partition=h100" in result.out) == (0, True)


def test_a_wrong_kernel_is_a_failed_line(monkeypatch):
    wrong = Kernels(attention=lambda q, *_: q)
    monkeypatch.setattr(kernels, "kernels_for", lambda device: wrong)
    monkeypatch.setattr(kernels, "attend", lambda q, k, v, mask: q * k * v)
    with kernels_on_cpu():
        findings = kernels._check_all(plan_of(*SHAPE), RankInfo())
    assert {line.check: line.status for line in findings} == {
        "kernel: attention": "fail",
        "kernel: loss": "ok",
        "kernel: full": "fail",
    }


def test_the_delta_rules_kernel_has_a_line_of_its_own(monkeypatch):
    def status(offered):
        monkeypatch.setattr(kernels, "kernels_for", lambda device: offered)
        with kernels_on_cpu():
            found = kernels._check_all(plan_of(*SHAPE, "arch.mixers=gated_delta"), RankInfo())
        return {line.check: line.status for line in found}["kernel: gated_delta"]

    assert status(GPU_KERNELS) == "ok"
    assert status(Kernels(delta_rule=lambda q, k, v, *_: v)) == "fail"


def crash_on_a_rank(rank_info):
    crash()


@pytest.mark.slow
def test_a_check_that_crashes_or_hangs_is_a_failed_line():
    (crashed,) = finding.run_isolated("links", crash_on_a_rank, "Mend it.", 120)
    assert (crashed.status, crashed.detail) == ("fail", "RuntimeError: injected fault")
    (hung,) = finding.run_isolated("links", crash_on_a_rank, "Mend it.", 0)
    assert (hung.status, "no answer" in hung.detail) == ("fail", True)


class Wandb(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        viewer = {"id": "1", "entity": "lab", "username": "lab", "teams": {"edges": []}}
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps({"data": {"viewer": viewer}}).encode())

    def log_message(self, *_):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "status"), [(200, "ok"), (401, "fail"), (None, "warn")])
def test_the_wandb_key_is_tried_and_never_shown(satlab, monkeypatch, answer, status):
    with HTTPServer(("127.0.0.1", 0), Wandb) as server:
        server.status = answer
        Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_port if answer else free_port()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("WANDB_API_KEY", "5" * 40)
        found = examined(satlab, "checks=wandb")[1]["wandb"]
        server.shutdown()
    assert found["status"] == status, found
    assert os.environ["WANDB_API_KEY"] not in json.dumps(found)


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("checks=kernel", "Did you mean kernels?"),
        ("format=xml", "text or json"),
        ("budget.steps=5", "Leave budget.steps out"),
        ("size=2b", "size=2b is not available"),
    ],
)
def test_bad_input_is_named(satlab, argument, said):
    result = satlab("doctor", argument)
    assert (result.code, said in result.err, result.out) == (2, True, "")
