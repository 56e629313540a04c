import pytest

from satlab.config.compose import composer_for
from satlab.data import prepare as preparing
from satlab.data.sources import stdlib
from satlab.sweep.jobs import plan_jobs


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Prepare a corpus as a new process would, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*overrides, cache="cache"):
        stdlib.text_digest.cache_clear()
        with composer_for(None, may_download=True) as composer:
            (job,) = plan_jobs(composer, [*overrides, f"cache_dir={tmp_path / cache}"], False).jobs
        return preparing.prepare(job.plan.config)

    return call


@pytest.fixture
def prepare_files(prepare):
    def call(path, *overrides, **options):
        return prepare("data=files", f"data.path={path}", "tokenizer=bytes", *overrides, **options)

    return call
