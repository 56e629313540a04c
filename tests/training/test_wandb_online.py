"""W&B's real client, against a stand-in server."""

import json
import threading

import pytest
import wandb

from satlab.training import wandb_log
from tests.helpers import SMALL, crash, metrics_of, record_of, trace_of
from tests.training.test_wandb import history_of
from tests.training.wandb_server import WandbServer


@pytest.fixture
def server(monkeypatch):
    wandb.teardown()
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(wandb_log, "COUNTING_WAITS", [0])
        yield server
        wandb.teardown()
        server.shutdown()


def assert_holds(server, folder):
    rows = server.history(record_of(folder)["wandb_id"])
    for row, logged in zip(rows, metrics_of(folder), strict=True):
        assert row.items() >= logged.items()


def stored(server, folder, key):
    return json.loads(server.runs[record_of(folder)["wandb_id"]][key])


@pytest.mark.slow
def test_a_resumed_and_evaluated_run_has_each_step_once_and_its_axes(
    satlab, train, server, after_step
):
    after_step(4, crash)
    keys = ["logger=wandb", "checkpoint.every_steps=2"]
    folder = train(*keys, "-m", code=1)
    assert satlab("train", *SMALL, *keys).code == 0
    assert satlab("eval", f"run={folder}", "measure=splits").code == 0
    # Step 3 was taken twice, and W&B keeps its first timings.
    rows, keys = server.history(record_of(folder)["wandb_id"]), ("step", "train_loss", "val_loss")
    assert [{key: row[key] for key in keys if key in row} for row in rows] == trace_of(folder, keys)
    assert "eval/splits/bigram/new" in stored(server, folder, "summary")
    assert "by_tokens/val_loss" in json.dumps(stored(server, folder, "config")["_wandb"])


def test_a_refused_run_goes_on_offline_and_is_synced_later(satlab, train, server):
    server.refuses = True
    folder = train("logger=wandb")
    assert len(history_of(folder)) == 6
    server.refuses = False
    assert "sent 6 steps" in satlab("sync").out
    assert_holds(server, folder)
    assert stored(server, folder, "summary")["status"] == "finished"


@pytest.mark.slow
def test_a_node_without_a_network_goes_on_offline(train, server, monkeypatch):
    server.shutdown()
    server.server_close()
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    assert len(history_of(train("logger=wandb"))) == 6


@pytest.mark.slow
def test_sync_repeats_nothing_and_mends_a_gap_through_a_new_id(satlab, train, server, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "5")  # The client repeats a refused id for that long.
    folder = train()
    assert satlab("sync", "logger.project=other").code == 0
    first = record_of(folder)["wandb_id"]
    assert server.runs[first]["project"] == "other"
    assert "W&B has every step" in satlab("sync").out
    assert_holds(server, folder)
    del server.runs[first]["history"][2]
    result = satlab("sync")
    assert (result.code, "holds 5 steps, and metrics.jsonl 6" in result.err) == (1, True)
    server.delete(first)
    assert satlab("sync").code == 0
    assert record_of(folder)["wandb_id"] != first
    assert_holds(server, folder)


def test_sync_without_a_key_says_so(satlab, train):
    train()
    assert "wandb login" in satlab("sync").err
