"""Train a study's runs again, from nothing but its folder and its data."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

from satlab.config.compose import Composer, composer_for
from satlab.config.launchers import launcher_of
from satlab.config.source_run import is_run
from satlab.data.cache import find_prepared
from satlab.data.corpus import Corpus
from satlab.data.paths import find_files
from satlab.data.prepare import prepare
from satlab.data.task_rows import TaskRows
from satlab.data.tokenizers.stored import load_tokenizer
from satlab.errors import SatlabError
from satlab.runs.folder import CONFIG_FILE, REMEDY
from satlab.runs.job import Job, RunKey
from satlab.runs.places import split_name, unknown_name, with_paths
from satlab.runs.study import runs_and_trials
from satlab.runs.sweeps import COPIES, changing_sweeps
from satlab.runs.timings import TIMINGS_FILE
from satlab.spec.config import RunConfig
from satlab.spec.plan import RunPlan
from satlab.study.from_runs import from_runs
from satlab.study.looks import LOOKS_FILE, Design, read_looks, record_look
from satlab.study.results import Arm, Results
from satlab.sweep.editing import follow_sweep_files
from satlab.sweep.jobs import plan_jobs
from satlab.sweep.rounds import run_rounds

MOST_ATTEMPTS = 16  # at the data, where several files have its name
# The author's devices and account are not this machine's. None of these changes a result.
ON_THIS_MACHINE = (
    "trainer.name=auto", "trainer.devices=auto", "trainer.num_nodes=auto", "batch.micro=null",
    "logger.entity=null",
)  # fmt: skip


def repeat_study(
    original: Path, copy: Path, data_dir: Path, overrides: Sequence[str]
) -> dict[RunKey, str]:
    """Returns how each run has ended. Nothing is trained unless every run can be."""
    results = from_runs(original, follow_sweep_files(original))
    arms = [arm for arm in results.arms if arm.has_results]
    if not arms:
        raise SatlabError(f"No run of {original} has ended, so there is nothing to repeat.")
    _check_unused(copy, results)
    words = [*ON_THIS_MACHINE, f"runs_dir={copy.parent}", f"study={copy.name}", *overrides]
    jobs: list[Job] = []
    for arm in arms:
        with _composer(arm, words) as (_, plan):
            job = _job_of(arm, plan, data_dir)
        for record in (run.record for run in arm.runs if run.record.is_done):
            jobs.append(job.with_config(seed=record.seed).compiled_as(record))
    _copy_design(results, copy)
    with _composer(arms[0], words) as (composer, _):  # A launcher of Hydra's needs it open.
        launcher = launcher_of(composer).sized_for(jobs)
        return run_rounds(iter([sorted(jobs, key=lambda job: job.seed)]), launcher)


def _check_unused(copy: Path, results: Results) -> None:
    own = {arm.hash for arm in (*results.arms, *results.retired, *results.superseded)}
    if copy.resolve() == results.path.resolve() or any(
        record.arm_hash not in own for _, record in runs_and_trials(copy)
    ):
        raise SatlabError(f"{copy} holds other runs. Give the repeat a new study, with to=NAME.")


@contextmanager
def _composer(arm: Arm, words: Sequence[str]) -> Iterator[tuple[Composer, RunPlan]]:
    with composer_for(arm.runs[0].folder.path / CONFIG_FILE, may_download=True) as composer:
        assert composer.received
        composer.received.is_run = True
        (job,) = plan_jobs(composer, words, multirun=False).jobs
        yield composer, job.plan


def _job_of(arm: Arm, plan: RunPlan, data_dir: Path) -> Job[RunPlan]:
    config, corpus = (
        (plan.config, TaskRows(plan)) if arm.task else _with_data(arm, plan.config, data_dir)
    )
    plan = replace(plan, config=config.model_copy(update={"arm": arm.label}))
    job = Job(plan, corpus.folder.absolute(), corpus.fingerprint)
    if changed := job.differences(arm.record):
        raise SatlabError(
            f"This would not repeat {arm.label}: it differs in {', '.join(changed)}. Give only "
            "keys that change no result."
        )
    return job


def _with_data(arm: Arm, config: RunConfig, data_dir: Path) -> tuple[RunConfig, Corpus]:
    """Find the arm's tokens, in the cache or by preparing whichever files of that name give them.

    The run's own tokenizer is used, so that none has to be trained or downloaded.
    """
    stored, fingerprint = config.model_dump(mode="json"), arm.record.data_fingerprint
    cached = find_prepared(config, fingerprint)
    keys = ["pretrained"] if cached else ["data", "pretrained"]
    sections = {key: stored[key] for key in keys + (["tokenizer"] if config.source_run else [])}
    candidates: dict[str, list[str]] = {}
    with_paths(sections, lambda path: candidates.setdefault(path, _look_for(path, data_dir))[0])
    for chosen in islice(product(*candidates.values()), MOST_ATTEMPTS):
        moved = with_paths(sections, dict(zip(candidates, chosen, strict=True)).__getitem__)
        config = RunConfig.model_validate(stored | moved)
        corpus = cached or prepare(config, load_tokenizer(arm.runs[0].folder.path, REMEDY))
        if corpus.fingerprint == fingerprint:
            return config, corpus
    origins = "; ".join(source.origin for source in arm.record.data_sources.values())
    raise SatlabError(
        f"This data gives other tokens than {arm.label} was trained on. That read {origins}, "
        f"with Python {arm.record.libraries['python']}. Give the same data, or a copy of its "
        "author's cache as cache_dir=DIR."
    )


def _look_for(path: str, data_dir: Path) -> list[str]:
    """List the places near `data_dir` that have its name, if it is not where it was."""
    name = unknown_name(path)
    if not name and (not path.startswith("/") or _exists(path)):
        return [path]
    name = name or split_name(path)[1]
    folders = [data_dir, *sorted(data_dir.glob("*/")), *sorted(data_dir.glob("*/*/"))]
    folders += [data_dir.parent] if name.partition("/")[0] == data_dir.name else []
    if not (found := [str(folder / name) for folder in folders if _exists(str(folder / name))]):
        raise SatlabError(
            f"The study needs {name}, which this machine does not have where its author did. Give "
            "the folder that holds it, as data_dir=DIR."
        )
    return found


def _exists(pattern: str) -> bool:
    try:
        find_files(pattern, "data.path")
    except SatlabError:
        return is_run(pattern)
    return True


def _copy_design(results: Results, copy: Path) -> None:
    """With the same plan, tuning and earlier looks, the same losses give the same verdicts."""
    with changing_sweeps(copy) as sweeps:
        if not sweeps:
            sweeps[:] = (sweep.model_copy(deep=True) for sweep in results.sweeps)
            for file in (sweep.file for sweep in sweeps if sweep.file):
                file.path = None
    if (results.path / COPIES).is_dir() and not (copy / COPIES).exists():
        shutil.copytree(results.path / COPIES, copy / COPIES, symlinks=True)
    for name in (LOOKS_FILE, TIMINGS_FILE):
        if (results.path / name).is_file() and not (copy / name).exists():
            shutil.copyfile(results.path / name, copy / name)
    # A retired arm has no runs in the copy, and must still count there.
    seen = {arm_hash for key in read_looks(copy).pairs for arm_hash in key.split("/")}
    unseen = [arm.hash for arm in results.retired if arm.has_results and arm.hash not in seen]
    record_look(copy, [(arm_hash, Design(seeds=[])) for arm_hash in unseen])
