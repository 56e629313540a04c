"""Ranks take seconds to start, so one group of them trains many runs."""

import itertools
import math
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from satlab.data.prepare import prepare
from satlab.files import write_bytes
from satlab.launch.run import train_run
from satlab.log import to_terminal
from satlab.runs.job import Job
from satlab.runtime.rank_info import RankInfo
from satlab.runtime.workers import Workers
from satlab.runtime.world import World
from tests.data.helpers import prose, write_jsonl
from tests.helpers import SMALL, plan_of

SATLAB = [sys.executable, "-m", "satlab"]
# A process of its own would read the whole standard library. 333 tokens fill no batch evenly.
OWN_DATA = [*SMALL, "data=files", "data.path=text.jsonl", "data.val_tokens=333", "cache_dir=cache"]


def write_text_file():
    write_jsonl("text.jsonl", [f"{text} {n**5:x}" for n, text in enumerate(prose(400, words=8))])


def job_of(*overrides):
    plan = plan_of(*OWN_DATA, "audit=false", *overrides)
    corpus = prepare(plan.config)
    return Job(plan, corpus.folder.absolute(), corpus.fingerprint)


def train_each(jobs, world):
    for job in jobs:
        train_run(job, world)


def serve(mailbox, rank_info):
    """Do each piece of work that arrives, in its test's folder."""
    world = World.join(rank_info)
    for number in itertools.count():
        wait_until((request := mailbox / str(number)).exists, math.inf)
        folder, work = pickle.loads(request.read_bytes())
        os.chdir(folder)
        work(world)
        world.wait_for_all()
        request.with_suffix(".done").touch()


class Ranks:
    def __init__(self, size):
        self._mailbox, self._numbers = tempfile.TemporaryDirectory(), itertools.count()
        first = RankInfo(size=size, local_size=size)
        with to_terminal():
            self._workers = Workers(partial(serve, Path(self._mailbox.name)), first)

    def run(self, work):
        request = Path(self._mailbox.name, str(next(self._numbers)))
        write_bytes(request, pickle.dumps((Path.cwd(), work)))
        done = request.with_suffix(".done")
        wait_until(lambda: done.exists() or self._workers.poll() is not None, 900)
        assert done.exists(), "A rank has failed."

    def end(self):
        self._workers.close()
        self._mailbox.cleanup()


_groups = {}  # by their number of ranks


def on_ranks(ranks, work):
    """`work` takes a World, and is pickled by name. The ranks stay for the file's other tests."""
    group = _groups.pop(ranks, None) or Ranks(ranks)
    try:
        group.run(work)
    except BaseException:
        group.end()
        raise
    _groups[ranks] = group


def end_ranks():
    while _groups:
        _groups.popitem()[1].end()


@contextmanager
def started(*command, **options):
    """Whatever the test does, the process and all that it started have ended afterwards."""
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
        process.wait()
        process.stdout.close()


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def wait_for_training(study="default"):
    """The folder of a run that has logged a step."""
    files = partial(Path("runs", study).glob, "[!.]*/metrics.jsonl")
    return wait_until(lambda: next((f.parent for f in files() if f.stat().st_size), None))


def only_run(study="default"):
    (folder,) = Path("runs", study).glob("[!.]*-seed*")
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
