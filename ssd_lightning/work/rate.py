"""`ssd lr`: a short training whose learning rate keeps growing, and the rate that its loss suggests."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytorch_lightning as pl

from ssd_lightning.errors import UserError
from ssd_lightning.report.plots.learning_rate import plot_rates
from ssd_lightning.runs.folder import Group, write_csv
from ssd_lightning.training import builders
from ssd_lightning.training.callbacks.progress import ProgressFile
from ssd_lightning.work.finish import finish

_LOWEST, _HIGHEST = 1e-5, 3.0
_MEMORY, _BLOWN_UP, _BELOW_THE_BEST = 0.85, 3, 10


def find_rate(group: Group) -> None:
    [run] = group.runs
    config, steps = run.config, run.config["steps"]
    config["trainer"] |= {"max_epochs": -1, "max_steps": steps, "limit_val_batches": 0, "check_val_every_n_epoch": 1}
    data, rates, watch = builders.build_data(config), np.geomspace(_LOWEST, _HIGHEST, steps + 1), _Watch()
    module = builders.build_module([config], data)
    module.schedule = _Factors(rates / module.members[0].recipe.optimizer.lr)
    builders.build_trainer(config, [watch, ProgressFile(group.progress)], default_root_dir=run.folder).fit(module, data)
    if not watch.smooth:
        raise UserError("The loss is not finite from the first step: try trainer.precision=32-true.")
    rates = rates[: len(watch.smooth)]
    suggestion = float(f"{rates[np.argmin(watch.smooth)] / _BELOW_THE_BEST:.2g}")
    rows = zip(rates.tolist(), watch.losses, watch.smooth, strict=True)
    write_csv(run.folder / "lr.csv", [{"lr": lr, "loss": loss, "smoothed": smooth} for lr, loss, smooth in rows])
    plot_rates(rates, watch.losses, watch.smooth, suggestion, run.folder / "lr.png")
    finish(run, {"lr": suggestion, "steps": len(rates)})


@dataclass
class _Factors:
    factors: np.ndarray

    def __call__(self, step: int, steps: int) -> float:
        return float(self.factors[step])


class _Watch(pl.Callback):
    """Keeps each step's loss and their moving average, and ends the training once that has blown up."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.smooth: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, *args: Any) -> None:
        if trainer.global_step == len(self.losses):  # gradients are still accumulating
            return
        if finite := math.isfinite(loss := float(outputs["loss"])):
            self.losses.append(loss)
            self.smooth.append(float(np.average(self.losses, weights=_MEMORY ** np.arange(len(self.losses))[::-1])))
        trainer.should_stop = not finite or self.smooth[-1] > _BLOWN_UP * min(self.smooth)
