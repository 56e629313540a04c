"""A W&B workspace for a study."""

import re
from pathlib import Path
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from satlab.errors import summarise
from satlab.outputs import check_outputs, predates_ledger, write_outputs
from satlab.study.report.formats import as_markdown
from satlab.study.report.tables import verdict_table
from satlab.study.verdicts import Comparison

DASHBOARD_FILE = "dashboard.json"
MAX_RUNS = 1000


def check_dashboard_file(study: Path) -> None:
    check_outputs(study, [DASHBOARD_FILE], _unlisted_dashboard(study))


def _unlisted_dashboard(study: Path) -> list[str]:
    is_unlisted = predates_ledger(study / DASHBOARD_FILE, ("entity", "project", "spec"))
    return [DASHBOARD_FILE] if is_unlisted else []


def save_dashboard(study: Path, comparison: Comparison) -> str:
    """Save the workspace's definition, publish it if W&B can be reached, and say which."""
    workspace = build_workspace(study.name, comparison)
    path = study / DASHBOARD_FILE
    definition = workspace._to_model().model_dump_json(by_alias=True, exclude_none=True, indent=2)
    files = {DASHBOARD_FILE: definition.encode()}
    write_outputs(study, files, inherited=_unlisted_dashboard(study))
    reason = "it is offline, or has no key"
    try:
        if wandb.setup().settings.mode == "online" and wandb.login(prompt=False, verify=False):
            workspace.entity = workspace.entity or str(wandb.Api().default_entity)
            return f"Dashboard: {workspace.save().url}"
    except Exception as error:  # those of its client and of the network have no common base
        reason = summarise(error)
    return (
        f"The dashboard is not on W&B ({reason}), and its definition is in {path}. To publish it, "
        "run `wandb login` where W&B can be reached, upload offline runs with `wandb sync`, and "
        "repeat this command."
    )


def build_workspace(study: str, comparison: Comparison) -> workspaces.Workspace:
    def lines(metric: str, x: str, title: str) -> panels.LinePlot:
        return panels.LinePlot(
            title=title,
            x=x,
            y=[metric],
            groupby=panels.Config("arm"),
            groupby_aggfunc="mean",
            groupby_rangefunc="minmax",
            max_runs_to_show=MAX_RUNS,
        )

    logged = (
        key
        for arm in comparison.results.arms
        for last in arm.runs[0].folder.metrics.read(most=2)
        for key in last
    )
    keys = list(dict.fromkeys(logged))
    sections: dict[str, list[Any]] = {
        "Verdicts": [panels.MarkdownPanel(markdown=as_markdown(verdict_table(comparison.verdicts)))]
        if comparison.verdicts
        else [],
        "Loss": [
            lines(f"by_{axis}/{loss}", axis, f"{loss} against {axis}")
            for loss in ("val_loss", "train_loss")
            for axis in ("tokens", "flops")
        ],
        "Throughput": [
            lines(key, "tokens", key)
            for key in ("tokens_per_second", "mfu", "peak_memory_gb")
            if key in keys
        ],
        "Gates": [
            lines(key, "tokens", key)
            for key in keys
            if re.match(r"gates/(?!\w+_(dead|saturated)/)", key)
        ],
    }
    logger = next(
        (arm.config.logger for arm in comparison.results.arms if arm.config.logger.project), None
    )
    return workspaces.Workspace(
        entity=(logger and logger.entity) or "",
        project=(logger and logger.project) or "satlab",
        name=re.sub(r"[^\w .,-]+", " ", study),  # W&B refuses symbols
        sections=[
            workspaces.Section(name=name, panels=own, is_open=name != "Gates")
            for name, own in sections.items()
            if own
        ],
        runset_settings=workspaces.RunsetSettings(
            filters=[workspaces.Config("study") == study], groupby=[workspaces.Config("arm")]
        ),
    )
