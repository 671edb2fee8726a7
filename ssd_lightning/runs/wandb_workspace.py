"""The saved view in which W&B compares a sweep's runs."""

import re
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from ssd_lightning.files import digest
from ssd_lightning.runs.loggers import Summary, axis_name

_MOST_RUNS = 100  # W&B draws ten unless told otherwise


def sweep_workspace(summary: Summary, entity: str, project: str, group: str) -> workspaces.Workspace:
    """Returns a view of a sweep's trainings, in which the seeds of a variant are one group."""
    score = panels.SummaryMetric(summary.monitor)
    axes = {key: panels.Config(f"swept.{axis_name(key)}") for key in summary.keys}
    curves = [panels.LinePlot(title=name, x="epoch", y=[name]) for name in (summary.monitor, "train/loss", "val/loss")]
    by_key: list[Any] = [
        panels.ScatterPlot(title=key, x=axis, y=score)
        if all(isinstance(row[key], int | float) for row in summary.rows)
        else panels.BarPlot(title=key, metrics=[summary.monitor], groupby=axis, groupby_aggfunc="mean")
        for key, axis in axes.items()
    ]
    columns = [panels.ParallelCoordinatesPlotColumn(metric=axis, display_name=key) for key, axis in axes.items()]
    parallel = panels.ParallelCoordinatesPlot(columns=[*columns, panels.ParallelCoordinatesPlotColumn(metric=score)])
    sections = {
        "Variants": [panels.BarPlot(title=summary.monitor, metrics=[summary.monitor]), parallel],
        "Score against each key": by_key,
        "Learning curves": curves,
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=re.sub(r"[^\w .,-]+", " ", group),  # W&B takes some signs for emojis, and refuses them
        sections=[workspaces.Section(name=name, panels=own, is_open=True) for name, own in sections.items() if own],
        settings=workspaces.WorkspaceSettings(x_axis="epoch", max_runs=_MOST_RUNS),
        runset_settings=workspaces.RunsetSettings(
            filters=workspaces.And(
                workspaces.Config("group_id") == digest(group), workspaces.Metric("JobType") == "train"
            ),
            groupby=[workspaces.Config("variant")],
            order=[workspaces.Ordering(workspaces.Summary(summary.monitor), ascending=False)],
        ),
    )
