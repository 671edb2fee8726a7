"""`ssd explain` and `ssd lr`, which take a training's keys and a few of their own."""

from collections.abc import Collection
from typing import Annotated

import albumentations as A
from pydantic import Field
from rich.console import RenderableType

from ssd_lightning.commands.train import Train
from ssd_lightning.config import Config, ranks, targets
from ssd_lightning.data import geometry
from ssd_lightning.errors import UserError
from ssd_lightning.runs.folder import Run
from ssd_lightning.settings import Fraction, checked
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training import builders
from ssd_lightning.work.explain import chosen_image, explain
from ssd_lightning.work.rate import find_rate


@checked
def _explain_options(image: str | None = None, split: str = "val", score: Fraction | None = None) -> Config:
    return {"image": image, "split": split, "score": score}


@checked
def _rate_options(steps: Annotated[int, Field(ge=10)] = 100) -> Config:
    return {"steps": steps}


def _foreign_steps(augment: Config) -> list[str]:
    def is_step(package: str, name: str) -> bool:
        if package == "albumentations":
            return isinstance(found := getattr(A, name, None), type) and issubclass(found, A.BasicTransform)
        return package == "ssd_lightning.data" and (
            name == "Augment" or isinstance(getattr(geometry, name, None), type)
        )

    return [target for _, target in targets(augment) if not is_step(*target.rpartition(".")[::2])]


class Explain(Train):
    work = staticmethod(explain)
    light = True

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        options = _explain_options(**{key: config[key] for key in ("image", "split", "score") if key in config})
        config = super().complete(config, typed) | options
        if checkpoint := builders.starting_checkpoint(config):
            config["score"] = round(checkpoint.score, 2) if config["score"] is None else config["score"]
            augment = checkpoint.config.get("augment")
            if augment and not any(key.split(".")[0] in ("augment", "experiment") for key in typed):
                if config["trust"] is not True and (foreign := _foreign_steps(augment)):
                    raise UserError(
                        f"The checkpoint's augment would run {foreign[0]}: add trust=true, or type an augment=."
                    )
                config["augment"] = augment
        return config

    def check_files(self, job: Job) -> str:
        chosen_image(job.config, builders.build_data(job.config))
        return super().check_files(job)

    def shown(self, run: Run) -> list[RenderableType]:
        more = [] if run.config["checkpoint"] else ["With checkpoint=RUN it pictures the decoded boxes and NMS too."]
        return [*map(str, sorted(run.folder.glob("*.png"))), *more]


class FindRate(Train):
    work = staticmethod(find_rate)
    light = True

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        return super().complete(config, typed) | _rate_options(**{key: config[key] for key in {"steps"} & set(config)})

    def check_files(self, job: Job) -> str:
        if ranks(job.config) > 1:
            raise UserError("ssd lr runs on one device: remove trainer.devices.")
        return super().check_files(job)

    def shown(self, run: Run) -> list[RenderableType]:
        rate = f"Suggested: optimizer.lr={run.metrics['lr']:g}, a tenth of the rate at which the loss was lowest."
        return [rate, f"Plot: {run.folder / 'lr.png'}"]
