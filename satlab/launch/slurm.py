"""`hydra/launcher=slurm`: submit a sweep as job arrays, through submitit."""

import io
import os
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import ExitStack, redirect_stderr
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock
from pydantic import Field, StrictBool

from satlab.errors import SatlabError, counted
from satlab.launch.launcher import BackgroundLauncher, More, Statuses, freeze, report_end
from satlab.launch.packs import Pack, in_packs, run_pack
from satlab.log import ON_STDERR, log
from satlab.runs.claims import holder, require_flock
from satlab.runs.folder import RECORD_FILE
from satlab.runs.job import Job, by_study
from satlab.runs.queue import (
    Submission,
    job_name,
    job_states,
    launch_folder,
    local_cluster,
    submissions,
)
from satlab.runtime.partitions import Partitions
from satlab.spec.config import Count, Text, Whole

POLL_SECONDS = (2, 60)  # at first, and at most
CPUS_PER_GPU = 4
# How sbatch refuses an array past MaxArraySize, MaxSubmitJobs or MaxJobCount.
TOO_LARGE = "Invalid job array specification"
NO_ROOM = r"(Max|Grp)SubmitJob|job queue full|temporarily unable to accept job"
CLUSTER_VARIABLES = ("SBATCH_CLUSTERS", "SLURM_CLUSTERS")
Held = list[tuple[Job, Submission]]


class SlurmLauncher(BackgroundLauncher):
    wait: StrictBool
    partition: Text | None
    account: Text | None
    qos: Text | None
    constraint: Text | None
    timeout_min: Count
    signal_delay_s: Count
    pack_min: Annotated[Whole, Field(ge=0)]
    gpus_per_node: Annotated[Whole, Field(ge=0)] | Text | None
    cpus_per_device: Count | None
    mem_gb: Count | None
    array_parallelism: Count
    setup: list[str]
    additional_parameters: dict[str, Any]

    @property
    def is_local(self) -> bool:
        return False

    def check(self, jobs: Sequence[Job]) -> None:
        if 60 * self.timeout_min < 2 * self.signal_delay_s:
            raise SatlabError(
                f"hydra.launcher.timeout_min={self.timeout_min} leaves little time before the "
                f"warning at hydra.launcher.signal_delay_s={self.signal_delay_s}. Raise the one "
                "or lower the other."
            )
        self._check_script_text({str(job.study.absolute()) for job in jobs})
        for study in by_study(jobs):
            require_flock(launch_folder(study, "jobs"))
        fresh = [job for job in jobs if job.plan.config.fresh]
        if fresh:
            self._wants_gpus()  # which refuses a partition that has none
        for own in by_study(fresh).values():
            for job, (owner, _) in zip(own, _owners(own), strict=True):
                if owner:
                    raise SatlabError(
                        f"{job.title} is under way ({owner}). Stop it before fresh=true."
                    )

    def launch(self, jobs: Sequence[Job], more: More = tuple) -> Statuses:
        copies: dict[Path, Path] = {}  # of satlab, by study; jobs that wait for room get the same
        held: Held = []
        left = yield from self._hand_over(jobs, len(jobs), copies, held)
        if left:
            then = "They follow" if self.wait else "Repeat the command to submit them"
            log.info(
                f"Slurm's limit on submitted jobs leaves out {counted(len(left), 'job')}. "
                f"{then} as room appears."
            )
        if not self.wait:
            yield from ((job, "queued") for job, _ in held)
            yield from ((job, "waiting") for job in left)
            return
        if held or left:
            log.info("Waiting. Ctrl-C leaves the jobs in the queue.")
        began, told = time.monotonic(), {"None"}
        while held or left:
            shortest, longest = POLL_SECONDS
            time.sleep(min(longest, max(shortest, (time.monotonic() - began) / 50)))
            ended = _ended(held, told)
            gone = {submission.job for _, submission in ended}
            held = [(job, submission) for job, submission in held if submission.job not in gone]
            begun = {own.job for job, own in ended if _is_since(job.log_file, job, own)}
            for job, submission in ended:
                status = _outcome(job, submission)
                if submission.job in begun and not _is_since(job.log_file, job, submission):
                    status = "interrupted"  # Its pack ended before its turn.
                report_end(job, status, _log_of(job, submission))
                yield job, status
            if ended and held and not left and (certain := more()):
                left = yield from self._hand_over(certain, len(certain), copies, held)
            elif left and (ended or not held):
                left = yield from self._hand_over(left, len(gone) or len(left), copies, held)

    def _hand_over(
        self, jobs: Sequence[Job], portion: int, copies: dict[Path, Path], held: Held
    ) -> Generator[tuple[Job, str], None, list[Job]]:
        """Add the jobs to `held`, submitting what nobody has. Returns those that found no room."""
        left = []
        for study, own in by_study(jobs).items():
            # Two commands at once would each find the jobs missing.
            with FileLock(launch_folder(study, "jobs") / "submit.lock"):
                new = []
                for job, (owner, submission) in zip(own, _owners(own), strict=True):
                    if not owner:
                        new.append(job)
                        continue
                    log.info(f"{job.title}: already queued or running ({owner}).")
                    if submission:
                        held.append((job, submission))
                    else:
                        yield job, "running"
                left += self._submit(new, portion, copies, held) if new else []
        return left

    def _check_script_text(self, studies: set[str]) -> None:
        """No quoting keeps these out of a batch script's lines, or out of Slurm's patterns."""
        for study in studies:
            if found := re.search(r"[\x00-\x1f\x7f\\]|%\d*[%AabJjNnSstux]", study):
                raise SatlabError(
                    f"The study's path {study!r} has {found[0]!r}, which Slurm would not take as "
                    "text. Choose another study or runs_dir."
                )
        options = self.model_dump(exclude={"setup", "additional_parameters"})
        for key, value in (options | self.additional_parameters).items():
            if "\n" in f"{key}{value}":
                raise SatlabError(f"The launcher's {key!r} has a line break. Remove it.")

    def _wants_gpus(self) -> bool:
        if str(self.gpus_per_node) == "0":
            return False
        asked = self.additional_parameters.get("partition") or self.partition
        return self._partitions().has_gpus(asked and str(asked), bool(self.gpus_per_node))

    def _partitions(self) -> Partitions:
        return Partitions.of_cluster(self._cluster())

    def _cluster(self) -> str | None:
        """The cluster that sbatch is told to use, if any. The environment beats a job's script."""
        options = self.additional_parameters
        names = [os.environ[name] for name in CLUSTER_VARIABLES if os.environ.get(name)]
        names = names or [str(options[key]) for key in ("clusters", "cluster") if key in options]
        chosen = ",".join(dict.fromkeys(names))
        if "," in chosen or chosen == "all":
            raise SatlabError(
                f"sbatch would choose among the clusters {chosen}, and satlab could not follow its "
                f"jobs. Name one cluster, in {', '.join(CLUSTER_VARIABLES)} or "
                "hydra.launcher.additional_parameters.clusters."
            )
        return chosen or None

    def _gpus(self) -> int:
        """The number in `gpus_per_node`, which may read h100:8."""
        count = str(self.gpus_per_node).rpartition(":")[2]
        return int(count) if count.isdigit() else 0

    def _submit(
        self, jobs: list[Job], portion: int, copies: dict[Path, Path], held: Held
    ) -> list[Job]:
        """Slurm's limits have too many sources to look up, so a refused portion is halved."""
        has_gpus, study, left = self._wants_gpus(), jobs[0].study, list[Job]()
        if is_first := study not in copies:
            copies[study] = freeze(study)
            if self.gpus_per_node is None and not self._partitions().with_gpus:
                log.info("Note: no partition of this cluster has GPUs, so the jobs train on CPUs.")
        alike: defaultdict[tuple[int, int], list[Job]] = defaultdict(list)
        for job in jobs:
            trainer = job.plan.config.trainer
            # Fixed now, since a job may see GPUs that are not its own.
            devices = trainer.devices or self._gpus() or 1
            fixed = job.with_config(trainer=trainer.model_copy(update={"devices": devices}))
            alike[devices, trainer.num_nodes or 1].append(fixed)
        for (devices, nodes), own in alike.items():
            resources = self.resources(study, devices, nodes, has_gpus, copies[study])
            seconds = 60 * min(self.pack_min, self.timeout_min) if nodes == 1 else 0
            rest = in_packs(own, seconds, has_gpus, resources["cpus_per_task"])
            while rest and portion:
                array = rest[:portion]
                if submitted := _submit_array(array, resources, self._cluster()):
                    held += submitted
                    rest = rest[portion:]
                else:
                    portion = len(array) // 2
            left += chain(*rest)
        if is_first:
            log.info(f"The jobs' output goes to {study / '.launch/slurm'}")
        return left

    def resources(
        self, study: Path, devices: int, nodes: int, has_gpus: bool, code: Path
    ) -> dict[str, Any]:
        """One task on each node, which starts a worker for each of its devices."""
        gpus = devices * has_gpus if self.gpus_per_node is None else self.gpus_per_node
        cpus = devices * (self.cpus_per_device or (CPUS_PER_GPU if gpus else 1))
        path = f"export PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}}"
        return {
            **self.model_dump(include={"partition", "account", "qos", "constraint"}),
            **self.model_dump(include={"signal_delay_s", "array_parallelism"}),
            "job_name": job_name(study),
            "time": self.timeout_min,
            "nodes": nodes,
            "ntasks_per_node": 1,
            "cpus_per_task": cpus,
            "gpus_per_node": gpus or None,
            "mem": f"{self.mem_gb}GB" if self.mem_gb else None,
            "wckey": None,
            "stderr_to_stdout": True,
            # The safe path leaves out the working folder, which may be a checkout.
            "setup": [*self.setup, path, "export PYTHONSAFEPATH=1"],
            # srun would otherwise inherit an --export of sbatch's, and drop that path.
            "srun_args": ["--export=ALL", "--kill-on-bad-exit=1", f"--cpus-per-task={cpus}"],
            "additional_parameters": {"requeue": True, **self.additional_parameters},
        }


def _owners(jobs: list[Job]) -> list[tuple[str | None, Submission | None]]:
    """For each of a study's jobs, who has its run if anyone does, and any entry in the queue."""
    earlier = submissions(jobs[0].study)
    states = job_states(list(earlier.values()))
    owners: list[tuple[str | None, Submission | None]] = []
    for job in jobs:
        submission = earlier.get((job.seed, job.arm_hash))
        if submission and submission.job in states:
            owners.append((f"job {submission.job}", submission))
        else:
            owners.append((holder(job.folder().home, job.seed, job.arm_hash), None))
    return owners


def _outside_allocation() -> ExitStack:
    """A job that is submitted from within another would inherit that one's resources."""
    from submitit.helpers import clean_env

    stack = ExitStack()
    if "SLURM_JOB_ID" in os.environ:
        settings = ("SLURM_CONF", "SLURM_CLUSTERS", "SBATCH_")
        kept = {key: value for key, value in os.environ.items() if key.startswith(settings)}
        stack.enter_context(clean_env())
        os.environ.update(kept)
    return stack


def _submit_array(packs: list[Pack], resources: dict[str, Any], cluster: str | None) -> Held:
    """Returns nothing if Slurm takes no array of this size now."""
    import submitit

    study, cluster = packs[0][0].study, cluster or local_cluster()
    logs = launch_folder(study, "slurm").absolute()
    executor = submitit.SlurmExecutor(logs)
    executor.update_parameters(**resources)
    try:
        with _outside_allocation(), redirect_stderr(io.StringIO()):  # submitit prints a refusal
            queued = executor.map_array(run_pack, packs)
    except submitit.core.utils.FailedJobError as error:
        for draft in logs.glob("[0-9a-f]" * 32 + ".pkl"):  # It leaves one for each job.
            draft.unlink()
        if re.search(NO_ROOM, str(error)) or (TOO_LARGE in str(error) and len(packs) > 1):
            return []
        raise SatlabError(f"Slurm refused the jobs: {str(error).strip()}") from None
    held = []
    entries = [(job, entry) for pack, entry in zip(packs, queued, strict=True) for job in pack]
    for job, entry in entries:
        submission = Submission(
            job=entry.job_id,
            cluster=cluster,
            log=f".launch/slurm/{entry.paths.stdout.name}",
            arm=job.plan.config.label,
            arm_hash=job.arm_hash,
            seed=job.seed,
            steps=job.plan.steps,
        )
        submission.save(study)
        held.append((job, submission))
        log.info(f"{job.title}: submitted as job {entry.job_id}.")
    return held


def _ended(held: Held, told: set[str]) -> Held:
    """The jobs that have left the queue. Each reason for holding another is told once."""
    try:
        states = job_states([submission for _, submission in held])
    except SatlabError as error:
        log.warning(f"Warning: {error} Trying again.", extra=ON_STDERR)
        return []
    for state in states.values():
        if state.reason not in told:  # such as a limit, under which it would wait for ever
            told.add(state.reason)
            log.info(f"Slurm holds {state}.")
    return [(job, submission) for job, submission in held if submission.job not in states]


def _outcome(job: Job, submission: Submission) -> str:
    if not (record := job.record()) or record.status == "running":
        return "failed"
    # A job that failed as it began has left the record as an earlier one wrote it.
    is_own = _is_since(job.folder().path / RECORD_FILE, job, submission)
    return record.status if record.is_done or is_own else "failed"


def _log_of(job: Job, submission: Submission) -> Path:
    """A run that shares its allocation has a log of its own, once it has begun."""
    return job.log_file if _is_since(job.log_file, job, submission) else job.study / submission.log


def _is_since(file: Path, job: Job, submission: Submission) -> bool:
    submitted = submission.path(job.study).stat().st_mtime_ns
    return file.exists() and file.stat().st_mtime_ns >= submitted
