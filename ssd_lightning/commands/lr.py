"""`ssd lr` trains briefly while the learning rate grows, and suggests a rate from the loss."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pytorch_lightning as pl
from pydantic import Field
from rich.console import RenderableType

from ssd_lightning.commands.train import Train
from ssd_lightning.config import Config, ranks
from ssd_lightning.errors import UserError
from ssd_lightning.report.plots.learning_rate import plot_rates
from ssd_lightning.runs.folder import Group, Run, write_csv
from ssd_lightning.settings import checked
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training import builders
from ssd_lightning.training.callbacks.progress import ProgressFile

_LOWEST_RATE, _HIGHEST_RATE = 1e-5, 3.0
_SMOOTHING = 0.85
_DIVERGED_RATIO = 3  # of the smoothed loss to its minimum


@checked
def _options(steps: Annotated[int, Field(ge=10)] = 100) -> Config:
    return {"steps": steps}


class FindRate(Train):
    optional_keys = (*Train.optional_keys, "steps")
    in_process = True

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        return super().complete(config, typed) | _options(**{key: config[key] for key in {"steps"} & set(config)})

    def check_files(self, job: Job) -> str:
        if ranks(job.config) > 1:
            raise UserError("ssd lr runs on one device: remove trainer.devices.")
        return super().check_files(job)

    @staticmethod
    def work(group: Group) -> None:
        [run] = group.runs
        config, steps = run.config, run.config["steps"]
        config["trainer"] |= {
            "max_epochs": -1,
            "max_steps": steps,
            "limit_val_batches": 0,
            "check_val_every_n_epoch": 1,
        }
        data, watch = builders.build_data(config), _LossWatcher()
        rates = np.geomspace(_LOWEST_RATE, _HIGHEST_RATE, steps + 1)
        module = builders.build_module([config], data)
        module.schedule = _Factors(rates / module.members[0].recipe.optimizer.lr)
        builders.build_trainer(config, [watch, ProgressFile(group.progress)], default_root_dir=run.folder).fit(
            module, data
        )
        if not watch.smooth:
            raise UserError("The loss is not finite from the first step: try trainer.precision=32-true.")
        rates = rates[: len(watch.smooth)]
        suggestion = float(f"{rates[np.argmin(watch.smooth)] / 10:.2g}")
        rows = zip(rates.tolist(), watch.losses, watch.smooth, strict=True)
        write_csv(run.folder / "lr.csv", [{"lr": lr, "loss": loss, "smoothed": smooth} for lr, loss, smooth in rows])
        plot_rates(rates, watch.losses, watch.smooth, suggestion, run.folder / "lr.png")
        run.finish({"lr": suggestion, "steps": len(rates)})

    def summary(self, run: Run) -> list[RenderableType]:
        rate = f"Suggested: optimizer.lr={run.metrics['lr']:g}, a tenth of the rate at which the loss was lowest."
        return [rate, f"Plot: {run.folder / 'lr.png'}"]


@dataclass
class _Factors:
    factors: np.ndarray

    def __call__(self, step: int, steps: int) -> float:
        return float(self.factors[step])


class _LossWatcher(pl.Callback):
    """Keeps each step's loss and their moving average, and ends the training once that has blown up."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.smooth: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, *args: Any) -> None:
        if trainer.global_step == len(self.losses):  # gradients are still accumulating
            return
        if finite := math.isfinite(loss := float(outputs["loss"])):
            self.losses.append(loss)
            self.smooth.append(float(np.average(self.losses, weights=_SMOOTHING ** np.arange(len(self.losses))[::-1])))
        trainer.should_stop = not finite or self.smooth[-1] > _DIVERGED_RATIO * min(self.smooth)
