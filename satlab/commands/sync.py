"""`satlab sync`"""

import argparse

from pydantic import BaseModel, Field

from satlab.config.overrides import read_options
from satlab.errors import FAILED
from satlab.runs.study import study_path
from satlab.spec.config import Text

HELP = """\
keys:
  study=default        the study to upload, under runs_dir=runs
  logger.project=NAME  another project than the runs' own
  logger.entity=NAME   another team

Run it where W&B can be reached, such as on a login node. It sends the steps and evaluations that
W&B lacks, so you can repeat it at any time, also while jobs are training.

example:
  satlab sync study=demo
"""


class Options(BaseModel):
    study: Text = "default"
    runs_dir: Text = "runs"
    project: Text | None = Field(None, alias="logger.project")
    entity: Text | None = Field(None, alias="logger.entity")


def run(arguments: argparse.Namespace) -> int:
    options = read_options(arguments.overrides, Options)

    from satlab.training.wandb_sync import sync_study  # loads W&B, which --help should not wait for

    where = options.model_dump(include={"project", "entity"}, exclude_none=True)
    return FAILED if sync_study(study_path(options.runs_dir, options.study), where) else 0
