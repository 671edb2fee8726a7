"""`ssd eval checkpoint=SWEEP`: scores every seed of a sweep's best variants, and adds the scores to that sweep."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ssd_lightning.commands.arguments import take_options
from ssd_lightning.commands.evaluate import Eval
from ssd_lightning.commands.finalists import SELECTION_KEYS, Finalists
from ssd_lightning.composition.overrides import quoted
from ssd_lightning.config import Config, build
from ssd_lightning.errors import UserError
from ssd_lightning.evaluation.examples import pictures
from ssd_lightning.evaluation.file_names import DETECTIONS_FILE
from ssd_lightning.evaluation.stored import ScoredSplit, read_detections
from ssd_lightning.report.page import write_report
from ssd_lightning.report.study import Study
from ssd_lightning.runs.folder import Metrics, Run, read_csv
from ssd_lightning.runs.loggers import Logger, RunResult, sync_command
from ssd_lightning.runs.sweep_folder import SweepFolder, evaluation_folder, final_runs
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.sweep.results import writing

# With any other key of the data, the trainer or NMS, the scores would not be those of the sweep's own variants.
_KEEP_THE_SCORE = {
    *("data.batch_size", "data.workers", "data.cache_gb"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes"),
}


class EvalSweep(Eval):
    """Scores the finalists as a sweep of its own, which by default is a folder inside theirs."""

    def __init__(self, finalists: Finalists, adds_to_sweep: bool) -> None:
        super().__init__()
        self.finalists = finalists
        self.adds_to_sweep = adds_to_sweep

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> tuple["EvalSweep", list[str]]:
        """Returns the command, and the overrides of the sweep over `checkpoint` that it stands for."""
        selection, typed = take_options(arguments, "checkpoint", *SELECTION_KEYS)
        finalists = Finalists(Path(selection.pop("checkpoint")), **selection)  # type: ignore[arg-type]
        options, _ = take_options(typed, "out", "split")
        overrides = [*typed, finalists.override]
        if "out" not in options:
            keys = {text.lstrip("+").partition("=")[0] for text in typed}
            if changed := {key for key in keys if key.startswith(("nms", "data", "trainer"))} - _KEEP_THE_SCORE:
                raise UserError(f"With {min(changed)} the scores are not those of the sweep's variants: add out=DIR.")
            overrides.append(f"out={quoted(str(evaluation_folder(finalists.sweep, options.get('split', 'val'))))}")
        return cls(finalists, adds_to_sweep="out" not in options), overrides

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        return self.finalists.with_data_paths(super().complete(config, typed), typed)

    def check_files(self, job: Job) -> str:
        self.finalists.name(job)
        return super().check_files(job)

    def conclude(self) -> list[str]:
        sweep, runs = self.finalists.sweep, self.finalists.runs
        by_split = final_runs([sweep], {run.folder for run in runs})
        if not (self.adds_to_sweep and by_split):
            return []
        with writing(sweep):
            summary = write_report(study := Study([sweep]), sweep)
        split_folders = {
            run.folder: folder
            for variant in study.variants
            for run, folder in zip(variant.finished, variant.split_folders, strict=False)
        }
        for run in runs:
            evaluations = [scored[run.folder] for scored in by_split.values() if run.folder in scored]
            scores = {name: value for each in evaluations for name, value in each.metrics.items() if "/" in name}
            _log_again(run, scores, split_folders.get(run.folder))
        build(runs[0].config["logger"], "logger").conclude(replace(summary, id=SweepFolder.read(sweep).tracking_id))
        lines = [f"The sweep's own report has these scores too: {sweep / 'report.html'}"]
        if command := sync_command(sweep):
            lines.append(f"W&B logged them offline. To upload: {command}")
        return lines


def _log_again(run: Run, scores: Metrics, split_folder: Path | None) -> None:
    """Gives a finished run's logger its whole result once more, with further scores."""
    logger: Logger = build(run.config["logger"], "logger")
    result = RunResult("finished", run.metrics | scores, [], [])
    if logger.images and split_folder:
        split = ScoredSplit.read(split_folder)
        result.pictures = pictures(split, read_detections(run.folder / DETECTIONS_FILE), logger.images)
        result.classes = split.classes
    logger.start(run)
    logger.finish(run, read_csv(run.folder / "history.csv"), result)
    logger.close()
