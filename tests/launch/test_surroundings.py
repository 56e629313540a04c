"""What a cluster's scheduler and file system make of a run."""

import errno
import fcntl
from types import SimpleNamespace

import pytest

from satlab.launch.run import _mark_failed
from satlab.runs.folder import RunFolder
from tests.helpers import SMALL, record_of


@pytest.mark.parametrize("study", ["a\nrm b", "run%j", "at%4t"])
def test_a_name_that_slurm_would_not_take_as_text_is_refused(satlab, study):
    result = satlab("train", *SMALL, "hydra/launcher=slurm", f"study={study}")
    assert (result.code, "Slurm would not take as text" in result.err) == (2, True)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_is_named_as_the_cause(satlab, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "Not here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    result = satlab("train", *SMALL)
    assert (result.code, "lack flock" in result.err) == (2, True)


def test_a_rank_that_fails_between_an_interruption_and_its_record_loses_nothing(train):
    """The watchdog calls this and exits, while the main thread has yet to save its status."""
    folder = RunFolder(train())
    record = folder.read_record()
    folder.write_record(record.model_copy(update={"status": "running"}))
    record.status = "interrupted"
    run = SimpleNamespace(record=record, save_record=lambda: folder.write_record(record))
    _mark_failed(run, "Rank 1 failed")
    assert record_of(folder.path)["status"] == "interrupted"
