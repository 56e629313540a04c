"""Compare a study's arms and write its report. The command and `satlab.compare` both come here."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

from satlab.errors import SatlabError
from satlab.log import log
from satlab.lookup import find_command
from satlab.runs.study import study_command, study_path
from satlab.spec.config import Text
from satlab.study.findings import find
from satlab.study.ladders.outlook import AtSize, Wanted
from satlab.study.ladders.stored import store_forecasts
from satlab.study.metric import LOSS, Metric
from satlab.study.outside.report import report_table
from satlab.study.report.files import write_report
from satlab.study.report.pages import OVERVIEW, check_report_folder
from satlab.study.sequential import MIN_SEEDS
from satlab.study.statistics import MAX_SEEDS
from satlab.study.terminal import render

Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
ONLY_FOR_TABLES = {"max_seeds"}
ONLY_FOR_STUDIES = {"study", "runs_dir", "tokens", "flops", "tests", "dashboard"}


class CompareOptions(BaseModel):
    study: Text = "default"
    runs_dir: Text = "runs"
    table: Text | None = None
    baseline: Text | None = None
    metric: Annotated[tuple[Text, ...], Field(min_length=1)] = (LOSS,)
    primary: Text | None = None
    better: Literal["lower", "higher"] | None = None
    tokens: Amount | Literal["common"] | None = Field(None, alias="at.tokens")
    flops: Amount | Literal["common"] | None = Field(None, alias="at.flops")
    margin: Amount | None = None
    max_seeds: Annotated[int, Field(ge=MIN_SEEDS, le=MAX_SEEDS)] | None = Field(
        None, alias="seeds.max"
    )
    tests: tuple[Text, ...] = ()
    out: Text | None = None
    dashboard: bool = False
    forecast_size: Text | None = Field(None, alias="forecast.size")
    forecast_flops: Amount | None = Field(None, alias="forecast.flops")
    forecast_params: Amount | None = Field(None, alias="forecast.params")
    forecast_tokens: Amount | None = Field(None, alias="forecast.tokens")

    def wanted(self, at_size: AtSize) -> Wanted:
        size, flops, params = self.forecast_size, self.forecast_flops, self.forecast_params
        if sum(map(bool, (size, flops, params))) > 1 or (flops and self.forecast_tokens):
            raise SatlabError(
                "Name the run to forecast in one way: forecast.flops, or else forecast.size or "
                "forecast.params, which may have forecast.tokens beside them."
            )
        return Wanted(at_size, size, flops, params, self.forecast_tokens)

    def chosen_metrics(self) -> list[Metric]:
        if self.tokens and self.flops:
            raise SatlabError("at.tokens and at.flops each say where to compare. Give only one.")
        if self.primary and self.primary not in self.metric:
            raise SatlabError(
                f"primary={self.primary} is not among metric={','.join(self.metric)}."
            )
        if self.better and len(self.metric) > 1:
            raise SatlabError("better= gives the direction of one metric. Compare each by itself.")
        axis: Literal["tokens", "flops"] | None = None
        if amount := self.tokens or self.flops:
            axis = "tokens" if self.tokens else "flops"
        at = None if amount == "common" else amount
        return [Metric(name, axis, at, self.better) for name in dict.fromkeys(self.metric)]

    def check_keys(self) -> None:
        idle = self.model_fields_set & (ONLY_FOR_STUDIES if self.table else ONLY_FOR_TABLES)
        if keys := sorted(CompareOptions.model_fields[name].alias or name for name in idle):
            what = "a study, and not table=" if self.table else "table=. A study has its own plan"
            raise SatlabError(f"{', '.join(keys)} only goes with {what}.")


class Compared(NamedTuple):
    text: str  # which has also been logged
    folder: Path  # of the report


def compare_study(options: CompareOptions, command_line: str, at_size: AtSize) -> Compared:
    """The report quotes `command_line`."""
    options.check_keys()
    wanted = options.wanted(at_size)
    metrics, out = options.chosen_metrics(), Path(options.out).expanduser() if options.out else None
    if options.table:
        table = Path(options.table).expanduser()
        out = out or table.with_name(f"{table.stem}-report")
        check_report_folder(out)
        settings = (options.primary, options.baseline, options.margin, options.max_seeds)
        return Compared(report_table(table, out, metrics, *settings, wanted, command_line), out)
    study = study_path(options.runs_dir, options.study)
    if (command := study_command(study)) != "train":
        if options.model_fields_set - {"study", "runs_dir"}:
            raise SatlabError(
                f"{study} is from `satlab {command}`, whose report takes no other key."
            )
        log.info(text := str(find_command(command).compare(study)))
        return Compared(text, study)
    out = out or study
    check_report_folder(out, OVERVIEW)
    if options.dashboard:
        from satlab.study import dashboard  # loads wandb

        dashboard.check_dashboard_file(study)
    findings = find(
        study, metrics, options.primary, options.baseline, options.margin, options.tests, wanted
    )
    log.info(text := render(findings))
    write_report(study, out, findings, command_line)
    store_forecasts(study, findings.outlook.unsaved)
    log.info(f"\nReport: {out / 'report.html'}\nLoss curves: {out / OVERVIEW}")
    if options.dashboard:
        log.info(dashboard.save_dashboard(study, findings.main))
    return Compared(text, out)
