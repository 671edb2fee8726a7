"""Weights & Biases. No other module knows about it."""

import os
import shlex
import shutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import wandb
from PIL import Image

from ssd_lightning.errors import UserError, describe
from ssd_lightning.runs.config import label, leaves
from ssd_lightning.runs.folder import Figures, Run
from ssd_lightning.runs.loggers import Logger, Outcome, Picture
from ssd_lightning.settings import Positive, checked
from ssd_lightning.structures import Detections

Mode = Literal["online", "offline"]


class WandbLogger(Logger):
    """One W&B run for each variant, grouped by sweep.

    With a login it logs as the epochs end. With none, or once W&B fails, it writes the run offline when that
    ends: every offline `init` opens a new folder, so only a run that is written at once stays one run.

    Args:
        project: Unset: W&B's own settings choose, or else "ssd_lightning".
        group: Unset: the name of the sweep's folder.
        offline: Even with a login.
        patience: Seconds to wait for the service, at the start and at the end.
    """

    @checked
    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        offline: bool = False,
        patience: Positive = 30,
    ) -> None:
        self.project, self.entity, self.group, self.tags, self.patience = project, entity, group, tags, patience
        for key, setting in (("project", {"project": project}), ("tags", {"run_tags": tuple(tags)})):
            try:
                wandb.Settings.model_validate(setting)
            except (wandb.Error, ValueError) as error:
                raise UserError(f"is refused by W&B ({describe(error)}): change it.", key) from None
        self.offline = offline
        self._live: Any = None
        self._went_online = False

    def update(self, run: Run, history: Sequence[Figures]) -> None:
        self._online(run, history, None)

    def finish(self, run: Run, history: Sequence[Figures], outcome: Outcome) -> None:
        if self._online(run, history, outcome):
            return
        with _survived():
            if _settings().mode != "disabled":
                for stale in run.folder.glob("wandb/offline-run-*"):
                    shutil.rmtree(stale)
                _log(self._open(run, "offline"), history, outcome)

    def _online(self, run: Run, history: Sequence[Figures], outcome: Outcome | None) -> bool:
        """Whether the service took it."""
        global _unreachable
        if self.offline or _unreachable:
            return False
        with _survived():
            if self._live is None:
                if _settings().mode != "online" or not wandb.login(prompt=False, verify=False):
                    return False
                self._went_online = True
                self._live = self._open(run, "online")
            _log(self._live, history, outcome)
            return True
        _unreachable = True
        return False

    def _open(self, run: Run, mode: Mode) -> Any:
        settings = wandb.Settings(
            console="off",
            silent=True,
            init_timeout=self.patience,
            finish_timeout=self.patience if mode == "online" else 0,
            finish_timeout_raises=True,
            # The machine is shared by a whole group, and environment.json describes it.
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            disable_git=True,
        )
        agents_run = _settings().sweep_id and _settings().run_id  # a sweep agent names its run
        # W&B does not free the id of an online run that it failed to open or finish.
        return wandb.init(
            project=self.project or _settings().project or "ssd_lightning",
            entity=self.entity,
            group=self.group or _settings().run_group or run.sweep,
            tags=list(self.tags) or None,
            name=run.name,
            id=(agents_run or run.tracking_id) + ("-offline" if mode == "offline" and self._went_online else ""),
            resume="allow" if mode == "online" else None,
            config=columns(run),
            dir=run.folder,
            mode=mode,
            reinit="create_new",
            settings=settings,
        )


_unreachable = False  # spares the other runs of this process the wait


def columns(run: Run) -> dict[str, Any]:
    """The config under its dotted keys. A list cannot be an axis, so it becomes a label, with numbers beside it."""
    flat = {}
    for key, value in (dict(leaves(run.config)) | run.swept).items():
        flat[key] = label(value) if isinstance(value, list) else value
        if value and isinstance(value, list) and all(isinstance(entry, int | float) for entry in value):
            flat |= {f"{key}_count": len(value), f"{key}_min": min(value), f"{key}_max": max(value)}
    return flat


def sync_command(out: Path) -> str | None:
    """What uploads the offline runs below `out`, if there are any."""
    for pattern in ("wandb/offline-run-*", "*/wandb/offline-run-*"):
        if any(out.glob(pattern)):
            return f"wandb sync {shlex.quote(str(out))}/{pattern}"
    return None


@contextmanager
def _survived() -> Iterator[None]:
    """No failure of W&B may end a training. The run's folder has all that was logged."""
    try:
        yield
    except Exception:
        traceback.print_exc()


def _settings() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # offline means that nothing leaves the machine
    return wandb.setup(wandb.Settings(silent=True)).settings


def _log(live: Any, history: Sequence[Figures], outcome: Outcome | None) -> None:
    for row in history:
        if row["epoch"] >= live.step:
            live.log(dict(row), step=int(row["epoch"]), commit=True)
    if outcome is None:
        return
    if outcome.pictures:
        names = dict(enumerate(outcome.classes))
        # A key for each image, so that its panel shows that image across the runs.
        live.log({f"examples/{number}": _image(picture, names) for number, picture in enumerate(outcome.pictures)})
    live.summary.update(outcome.metrics | {"status": outcome.status})
    live.finish(exit_code=int(outcome.status != "finished"))


def _image(picture: Picture, names: dict[int, str]) -> Any:
    def layer(found: Detections) -> dict[str, Any]:
        boxes = [
            {
                "position": dict(zip(("minX", "minY", "maxX", "maxY"), box, strict=True)),
                "domain": "pixel",
                "class_id": number,
                "box_caption": f"{names[number]} {score:.2f}",
                "scores": {"score": score},
            }
            for box, number, score in zip(
                found.boxes.tolist(), found.labels.tolist(), found.scores.tolist(), strict=True
            )
        ]
        return {"box_data": boxes, "class_labels": names}

    layers = {"predictions": layer(picture.detections), "ground_truth": layer(picture.objects)}
    return wandb.Image(Image.fromarray(picture.image), boxes=layers, file_type="jpg")
