"""`satlab status`"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict
from datetime import timedelta
from typing import Literal

from pydantic import BaseModel
from tabulate import tabulate

from satlab.config.overrides import read_options
from satlab.runs.study import study_path
from satlab.spec.config import Text
from satlab.study.status import RunState, study_status

HELP = """\
keys:
  study=default  runs_dir=runs
  format=text|json

A run is dead if it was killed without warning, and no process holds it. Running its command again
resumes it. The time left is training time, at the pace of its latest steps.

example:
  satlab status study=demo
"""
HEADERS = ["arm", "seed", "state", "step", "loss", "val loss", "time left", ""]


class Options(BaseModel):
    study: Text = "default"
    runs_dir: Text = "runs"
    format: Literal["text", "json"] = "text"


def run(arguments: argparse.Namespace) -> int:
    options = read_options(arguments.overrides, Options)
    states, warnings = study_status(study_path(options.runs_dir, options.study))
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if options.format == "json":
        print(json.dumps({"runs": list(map(asdict, states))}, indent=2))
        return 0
    align = ("left", "right", "left", *["right"] * 4, "left")
    print(tabulate(map(_row, states), HEADERS, disable_numparse=True, colalign=align))
    counts = Counter(state.state for state in states)
    print(f"\nRuns: {', '.join(f'{number} {state}' for state, number in counts.items())}.")
    return 0


def _row(run: RunState) -> list[str]:
    return [
        run.arm,
        "" if run.seed is None else str(run.seed),
        run.state,
        f"{run.step:,}/{run.steps:,}" if run.steps else "",
        *("" if loss is None else f"{loss:.4f}" for loss in (run.train_loss, run.val_loss)),
        "" if run.seconds_left is None else str(timedelta(seconds=round(run.seconds_left))),
        run.note,
    ]
