"""Compare a study's arms and write its report. The command and `satlab.compare` both come here."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from satlab.errors import SatlabError
from satlab.log import log
from satlab.lookup import find_command
from satlab.runs.study import study_command, study_path
from satlab.runs.sweeps import read_sweeps
from satlab.spec.config import Text
from satlab.study.arms import load_arms
from satlab.study.baselines import group_by_baseline
from satlab.study.comparison import compare
from satlab.study.confounds import check_tests
from satlab.study.metric import LOSS, Metric
from satlab.study.report.files import write_report
from satlab.study.scaling import fit_scaling
from satlab.study.terminal import render

Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class CompareOptions(BaseModel):
    study: Text = "default"
    runs_dir: Text = "runs"
    baseline: Text | None = None
    metric: Text = LOSS
    tokens: Amount | Literal["common"] | None = Field(None, alias="at.tokens")
    flops: Amount | Literal["common"] | None = Field(None, alias="at.flops")
    margin: Amount | None = None
    tests: tuple[Text, ...] = ()
    dashboard: bool = False

    def chosen_metric(self) -> Metric:
        if self.tokens and self.flops:
            raise SatlabError("at.tokens and at.flops each say where to compare. Give only one.")
        if not (amount := self.tokens or self.flops):
            return Metric(self.metric)
        return Metric(
            self.metric,
            "tokens" if self.tokens else "flops",
            None if amount == "common" else amount,
        )


def compare_study(options: CompareOptions, command_line: str) -> str:
    """Returns the verdicts as text, which is also logged. The report quotes `command_line`."""
    study, metric = study_path(options.runs_dir, options.study), options.chosen_metric()
    if (command := study_command(study)) != "train":
        if options.model_fields_set - {"study", "runs_dir"}:
            raise SatlabError(
                f"{study} is from `satlab {command}`, whose report takes no other key."
            )
        log.info(text := str(find_command(command).compare(study)))
        return text
    sweeps = read_sweeps(study)
    arms = load_arms(study, sweeps)
    metric.check_exists(arms)
    check_tests([*options.tests, *(key for sweep in sweeps for key in sweep.tests)])
    by_baseline = group_by_baseline(arms, sweeps, options.baseline)
    comparison = compare(arms, sweeps, by_baseline, metric, options.margin, options.tests)
    scaling = fit_scaling(comparison)
    log.info(text := render(comparison, scaling))
    write_report(study, comparison, scaling, command_line)
    log.info(f"\nReport: {study / 'report.html'}\nLoss curves: {study / 'loss_curves.png'}")
    if options.dashboard:
        from satlab.study.dashboard import save_dashboard  # loads wandb

        log.info(save_dashboard(study, comparison))
    return text
