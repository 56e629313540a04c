"""`satlab train`"""

import argparse
from functools import partial
from pathlib import Path

from satlab.commands import jobs
from satlab.commands.compose import composer_for
from satlab.commands.dry_run import dry_run
from satlab.commands.launchers import own_launcher
from satlab.commands.overrides import take_text
from satlab.commands.sweep import run_sweep
from satlab.data.prepare import prepare_all
from satlab.errors import SatlabError
from satlab.launch import cluster
from satlab.launch.job import run_task
from satlab.launch.rank import CODES
from satlab.runs.folder import CONFIG_FILE, RunFolder, open_run
from satlab.training.extension import check_extension, extend_plan
from satlab.training.task import LanguageTask

HELP = """\
keys (defaults first; docs/configuration.md has them all):
  arch=vanilla|resformer|satformer|san|san_ffn|latin|aether     ablations are arch.* keys
  arch.mixers=[full,mamba2]  arch.without=NAME   also sliding, differential, gated, linear,
                                                 compress, nsa and hybrid
  arch.placement=periodic|latin|blocks|shuffled|explicit
  size=tiny|24m|130m|340m|760m|1.3b              size.d_model, .layers, .heads, .kv_heads, .d_ff
  match=params|flops|depth                       match.reference, .vary, .pin, .tolerance
  data=stdlib|fineweb_edu|hf|files|tokens|mix    `satlab prepare --help` has their keys
  tokenizer=bpe|gpt2|cl100k|o200k|hf|bytes
  optim=adamw|muon  schedule=cosine|wsd          optim.lr, optim.adam_lr
  budget.tokens=N | budget.steps=N | budget.flops=N
  seq_len=N  batch.tokens=N  batch.micro=N  mask_documents=false|true  z_loss=0
  trainer=auto|ddp|fsdp                          trainer.devices, .num_nodes
  trainer.activation_checkpointing=auto|true|false    trainer.kernels=auto|torch
  trainer.precision=auto|32-true|bf16-mixed      trainer.compile=auto|true|false
  logger=wandb|none                              logger.project, .entity, .mode
  seed=0  study=default  arm=LABEL  runs_dir=runs  cache_dir=DIR
  pretrained=NAME|DIR                            start from a Llama or Qwen3 checkpoint
  facts.count=N                                  plant invented facts, for `eval measure=facts`
  sweep=NAME|FILE                                the arms of a sweep file
  audit=true|false                               the quick causality audit, once for each arm
  fresh=true                                     set an existing run aside and start again
  run=DIR                                        resume that folder, wherever it has moved
  extend=DIR budget.tokens=N                     a longer wsd run, from that one's start of decay
  hydra/launcher=slurm|parallel                  docs/clusters.md has their keys

The same command resumes an unfinished run and skips a finished one.

example:
  satlab train -m arch=vanilla,satformer seed=0,1,2 budget.steps=200 study=gates
"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    jobs.add_flags(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="list the jobs, with their FLOPs and device hours"
    )


def run(arguments: argparse.Namespace) -> int:
    return cluster.interruptible(partial(_run, arguments))


def _run(arguments: argparse.Namespace) -> int:
    config_file, overrides, resumed = _starting_point(arguments)
    with composer_for(config_file, arguments.config_dir, not arguments.dry_run) as composer:
        planned = jobs.plan_jobs(composer, overrides, arguments.multirun)
        plans = [extend_plan(j.plan) if j.plan.config.extend else j.plan for j in planned.jobs]
        is_sweep = own_launcher(composer) is not None or planned.is_sweep
        for note in planned.notes:
            print(f"Note: {note}")
        if arguments.dry_run:
            print(dry_run(plans, planned.sweep.tune if planned.sweep else None))
            return 0
        if is_sweep and (outer := cluster.outer_place()) and outer.size > 1:
            raise SatlabError(
                "The processes that torchrun or srun starts train one run together. Start a sweep "
                "by itself: it starts each job's processes, here or with hydra/launcher=slurm."
            )
        tasks = list(map(LanguageTask.of, plans, prepare_all([plan.config for plan in plans])))
        for task in tasks:
            if task.plan.config.extend:
                check_extension(task)
            if resumed:
                _check_same_run(task, resumed)
        if is_sweep:
            return run_sweep(composer, planned, tasks, jobs.repeating("train", arguments))
        code = run_task(tasks[0])
        return 1 if code == CODES["diverged"] else code


def _starting_point(
    arguments: argparse.Namespace,
) -> tuple[Path | None, list[str], RunFolder | None]:
    """The stored config, if any; the overrides; and the run that `run=` names."""
    resumed, overrides = take_text(arguments.overrides, "run")
    extended, _ = take_text(overrides, "extend")
    if not (named := resumed or extended):
        return arguments.config, overrides, None
    if arguments.config or (resumed and extended):
        raise SatlabError("run=, extend= and --config each say where to start. Give only one.")
    folder = open_run(named)
    study = folder.path.resolve().parent
    beside = [f"runs_dir={study.parent}", f"study={study.name}"]
    return folder.path / CONFIG_FILE, [*beside, *overrides], folder if resumed else None


def _check_same_run(task: LanguageTask, folder: RunFolder) -> None:
    if task.folder().path.resolve() != folder.path.resolve():
        changed = task.differences(folder.read_record())
        raise SatlabError(
            f"This would not be the run in {folder.path}: it differs in "
            f"{', '.join(changed) or 'its folder'}. To start from that run's settings, use "
            f"--config {folder.path / CONFIG_FILE}"
        )
