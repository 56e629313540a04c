"""`satlab doctor`"""

import argparse
import json
import tempfile
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from satlab.checks.doctor.finding import Finding
from satlab.config.compose import composer_for
from satlab.config.overrides import as_list, take_text
from satlab.errors import FAILED, SatlabError, counted, suggest, summarise
from satlab.runs.provenance import current_code, library_versions
from satlab.spec.model import BUILT_IN
from satlab.spec.plan import RunPlan
from satlab.sweep.jobs import plan_jobs

CHECKS = ("driver", "compiler", "kernels", "collectives", "storage", "slurm", "wandb", "steps")
SET_BY_DOCTOR = ("budget", "sweep", "run", "extend", "study", "logger", "hydra")
INDENT = " " * 28

HELP = f"""\
keys:
  runs_dir=runs        where locks and space are checked; nothing is left there
  format=text|json     json has every version and output, for a bug report
  checks=a,b           only some of {", ".join(CHECKS)}
  those of `satlab train --help`, for the steps; by default size=130m on a GPU, and tiny otherwise

Exits with 1 if a check fails. A warning is not a failure, and neither is a machine without a GPU.

example:
  satlab doctor size=1.3b trainer=fsdp mask_documents=true
"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir", type=Path, metavar="DIR", help="a folder of your own architectures"
    )


def run(arguments: argparse.Namespace) -> int:
    output, overrides = take_text(arguments.overrides, "format")
    listed, overrides = take_text(overrides, "checks")
    checks = CHECKS if listed is None else as_list(listed)
    _refuse_bad_options(output, checks, overrides)
    findings = []
    for finding in _examine(checks, overrides, arguments.config_dir):
        findings.append(finding)
        if output != "json":
            print(_line(finding), flush=True)
    counts = Counter(finding.status for finding in findings)
    if output == "json":
        report = {"ok": not counts["fail"], "satlab": current_code().model_dump()}
        report |= {"libraries": _libraries(), "checks": list(map(asdict, findings))}
        print(json.dumps(report, indent=2))
    else:
        warnings = counted(counts["warn"], "warning")
        print(f"\n{counts['ok']} passed, {counts['fail']} failed, {warnings}.")
    return FAILED if counts["fail"] else 0


def _refuse_bad_options(output: str | None, checks: Collection[str], overrides: list[str]) -> None:
    faults = [
        f"checks names {name}, which is not a check. {suggest(name, CHECKS)}"
        for name in checks
        if name not in CHECKS
    ]
    if output not in (None, "text", "json"):
        faults.append(f"format={output}: use text or json.")
    for override in overrides:
        key = override.partition("=")[0].lstrip("+")
        if key.replace("/", ".").partition(".")[0] in SET_BY_DOCTOR:
            faults.append(f"Leave {key} out. The doctor takes a few steps here, and keeps nothing.")
    if faults:
        raise SatlabError(*faults)


def _examine(
    checks: Collection[str], overrides: list[str], config_dir: Path | None
) -> Iterator[Finding]:
    import torch  # takes seconds, which --help should not wait for

    from satlab.checks.doctor import devices, kernels, services, steps, storage
    from satlab.data.parallel import usable_cores
    from satlab.runtime.hardware import find_compiler
    from satlab.spec.execution import wants_compiling

    driver = devices.check_driver()
    gpus = len(driver.facts.get("gpus", ()))
    device, size = torch.device("cuda" if gpus else "cpu"), "size=130m" if gpus else "size=tiny"
    if not take_text(overrides, "pretrained")[0]:
        overrides = [size, *overrides]
    plan = _plan(overrides, config_dir)
    if "driver" in checks or driver.status == "fail":
        yield driver
    if driver.status == "fail":  # they would only repeat it
        checks = [name for name in checks if name not in ("kernels", "collectives", "steps")]
    if "compiler" in checks:
        yield devices.check_compiler(device)
    if "kernels" in checks:
        mixers = BUILT_IN["mixer"]
        every = [f"arch.mixers=[{','.join(mixers)}]", f"size.layers={len(mixers)}", "match=depth"]
        yield from kernels.check_kernels(_plan([size, "arch.ffn=moe", *every], None))
    if "collectives" in checks:
        (links,) = devices.check_collectives(gpus)
        yield links
        if links.status == "fail":  # on several devices, the steps would hang
            overrides = [*overrides, "trainer.devices=1"]
    if "slurm" in checks:
        yield services.check_slurm()
    if "wandb" in checks:
        yield services.check_wandb()
    if "storage" not in checks and "steps" not in checks:
        return
    with ExitStack() as stack:
        try:
            scratch = Path(stack.enter_context(_scratch_folder(plan.config.runs_dir)))
        except OSError as error:
            cure = "Give a runs_dir that you can write to."
            yield Finding("runs_dir", "fail", f"{summarise(error)}.", cure)
            return
        if "storage" in checks:
            yield storage.check_locks(scratch)
            yield storage.check_space(scratch, plan)
        if "steps" in checks:
            is_wanted = wants_compiling(plan, bool(gpus), usable_cores())
            compiled = is_wanted and find_compiler(device) is not None
            flags = [f"--config-dir={config_dir}"] if config_dir else []
            yield steps.check_steps([*flags, *overrides], compiled, scratch)


def _plan(overrides: list[str], config_dir: Path | None) -> RunPlan:
    with composer_for(None, config_dir, may_download=True) as composer:
        return plan_jobs(composer, overrides, multirun=False).jobs[0].plan


def _scratch_folder(runs_dir: str) -> tempfile.TemporaryDirectory[str]:
    """A folder in `runs_dir`, or if there is none yet, in the folder where it would be made."""
    path = Path(runs_dir).expanduser().absolute()
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    return tempfile.TemporaryDirectory(prefix=".satlab-doctor-", dir=nearest)


def _libraries() -> dict[str, str | None]:
    optional = {"triton": "triton", "fla-core": "fla"}
    found = {
        name: version(name) if find_spec(module) else None for name, module in optional.items()
    }
    return {**library_versions(), **found}


def _line(finding: Finding) -> str:
    status = finding.status.upper() if finding.status == "fail" else finding.status
    line = f"{status:<6}{finding.check:<22}{finding.detail}"
    return f"{line}\n{textwrap.indent(finding.cure, INDENT)}" if finding.cure else line
