"""A sweep's best variants, as the checkpoints that `ssd promote` trains on from and `ssd eval` scores."""

from collections.abc import Collection
from pathlib import Path

from ssd_lightning.composition.overrides import quoted
from ssd_lightning.config import Config, merged, without
from ssd_lightning.errors import UserError
from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import Variant
from ssd_lightning.runs.folder import Run
from ssd_lightning.settings import Count, checked
from ssd_lightning.sweep.jobs import Job

_DATA_PATHS = ("root", "images", "annotations")
SELECTION_KEYS = ("top", "monitor")


class Finalists:
    """Every finished run of a sweep's `top` variants.

    Args:
        monitor: The metric that chooses them, in place of the sweep's own.
        distinct_weights: Variants that differ only in `nms` count once.
    """

    @checked
    def __init__(self, sweep: Path, top: Count = 3, monitor: str | None = None, distinct_weights: bool = False) -> None:
        study = Study([sweep], monitor=monitor)
        if study.on_test:
            raise UserError(f"{sweep} was scored on test, so it has no best variants: sweep on validation data.")
        best = study.scored
        if monitor and not best:
            raise UserError(f"No variant of {sweep} has a value for monitor={monitor}: choose another metric.")
        if distinct_weights:
            by_training = {variant.training: variant for variant in reversed(best)}
            best = [variant for variant in best if by_training[variant.training] is variant]
        self.sweep = study.folders[0]
        self._parents: dict[str, tuple[Variant, Run]] = {
            str(run.best): (variant, run) for variant in best[:top] for run in variant.finished
        }
        if not self._parents or not all(map(Path.exists, map(Path, self._parents))):
            raise UserError(f"{sweep} has no finished trainings with their checkpoints: name a sweep of ssd train.")

    @property
    def runs(self) -> list[Run]:
        return [run for _, run in self._parents.values()]

    @property
    def override(self) -> str:
        """The override that sweeps over their checkpoints."""
        return f"checkpoint={','.join(map(quoted, self._parents))}"

    def parent(self, config: Config) -> Run:
        """Returns the run whose checkpoint a config starts from."""
        return self._parents[config["checkpoint"]][1]

    def with_data_paths(self, config: Config, typed: Collection[str]) -> Config:
        """Returns the config with its parent's paths: the data may have moved since the checkpoint was written."""
        if "data.root" in typed:
            return config
        data = self.parent(config).config["data"]
        paths = {key: data[key] for key in _DATA_PATHS if key in data and f"data.{key}" not in typed}
        return merged(config, {"data": paths})

    def name(self, job: Job) -> None:
        """Names a job for the variant, seed and fold that it comes from, in place of its checkpoint's path."""
        variant, _ = self._parents[job.config["checkpoint"]]
        replicate = {"seed": job.config["seed"]} if len(variant.finished_seeds) > 1 else {}
        if (fold := job.config["data"].get("fold")) is not None:
            replicate["data.fold"] = fold
        job.swept = {"from": variant.name} | replicate | without(job.swept, "checkpoint")
