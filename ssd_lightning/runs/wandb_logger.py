"""Weights & Biases. No other module knows about it."""

import html
import os
import shutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import wandb

from ssd_lightning.errors import UserError, describe
from ssd_lightning.runs.config import label, leaves
from ssd_lightning.runs.folder import Figures, Run
from ssd_lightning.runs.loggers import Logger, Outcome, Picture, Summary
from ssd_lightning.settings import Positive, checked
from ssd_lightning.structures import Detections

Mode = Literal["online", "offline"]


class WandbLogger(Logger):
    """One W&B run for each variant, and one that sums up their sweep, which is their group.

    With a login it logs as the epochs end. With none, or once W&B fails, it writes the run offline when that
    ends: every offline `init` opens a new folder, so only a run that is written at once stays one run.

    Args:
        project: Unset: W&B's own settings choose, or else "ssd_lightning".
        group: Unset: the name of the sweep's folder.
        offline: Even with a login.
        checkpoints: Log each `best.ckpt` as an artifact.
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
        checkpoints: bool = False,
        patience: Positive = 30,
    ) -> None:
        self.project, self.entity, self.group, self.tags, self.patience = project, entity, group, tags, patience
        for key, setting in (("project", {"project": project}), ("tags", {"run_tags": tuple(tags)})):
            try:
                wandb.Settings.model_validate(setting)
            except (wandb.Error, ValueError) as error:
                raise UserError(f"is refused by W&B ({describe(error)}): change it.", key) from None
        self.offline, self.checkpoints = offline, checkpoints
        self._live: Any = None
        self._went_online = False

    def update(self, run: Run, history: Sequence[Figures]) -> None:
        self._online(_heading(run), lambda live: _log(live, history))

    def finish(self, run: Run, history: Sequence[Figures], outcome: Outcome) -> None:
        def write(live: Any) -> None:
            _log(live, history)
            if self.checkpoints and outcome.status == "finished":
                artifact = wandb.Artifact(f"detector-{run.tracking_id}", "model", metadata=dict(run.swept))
                artifact.add_file(str(run.best), skip_cache=True, policy="immutable")
                live.log_artifact(artifact)
            _log_outcome(live, outcome)

        self._whole(_heading(run), write)

    def conclude(self, summary: Summary) -> None:
        heading = _Heading(summary.folder, summary.id, "summary", summary.folder.name, "summary", dict)
        self._whole(heading, lambda live: _log_summary(live, summary))

    def _whole(self, heading: "_Heading", write: Callable[[Any], None]) -> None:
        with _staging_in(heading.folder / "wandb"):
            if self._online(heading, write):
                return
            with _survived():
                if _settings().mode != "disabled":
                    for stale in heading.folder.glob("wandb/offline-run-*"):
                        shutil.rmtree(stale)
                    write(self._open(heading, "offline"))

    def _online(self, heading: "_Heading", write: Callable[[Any], None]) -> bool:
        """Whether the service took it."""
        global _unreachable
        if self.offline or _unreachable:
            return False
        with _survived():
            if self._live is None:
                if _settings().mode != "online" or not wandb.login(prompt=False, verify=False):
                    return False
                self._went_online = True
                self._live = self._open(heading, "online")
            write(self._live)
            return True
        _unreachable = True
        return False

    def _open(self, heading: "_Heading", mode: Mode) -> Any:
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
            group=self.group or _settings().run_group or heading.sweep,
            tags=list(self.tags) or None,
            name=heading.name,
            job_type=heading.job,
            id=(agents_run or heading.id) + ("-offline" if mode == "offline" and self._went_online else ""),
            resume="allow" if mode == "online" else None,
            config=heading.config(),
            dir=heading.folder,
            mode=mode,
            reinit="create_new",
            settings=settings,
        )


_unreachable = False  # spares the other runs of this process the wait


class _Heading(NamedTuple):
    folder: Path
    id: str
    name: str
    sweep: str
    job: str
    config: Callable[[], dict[str, Any]]


def _heading(run: Run) -> _Heading:
    return _Heading(run.folder, run.tracking_id, run.name, run.sweep, "train", lambda: columns(run))


def columns(run: Run) -> dict[str, Any]:
    """The config under its dotted keys. A list cannot be an axis, so it becomes a label, with numbers beside it."""
    flat = {}
    for key, value in (dict(leaves(run.config)) | run.swept).items():
        flat[key] = label(value) if isinstance(value, list) else value
        if value and isinstance(value, list) and all(isinstance(entry, int | float) for entry in value):
            flat |= {f"{key}_count": len(value), f"{key}_min": min(value), f"{key}_max": max(value)}
    return flat


@contextmanager
def _survived() -> Iterator[None]:
    """No failure of W&B may end a training. The run's folder has all that was logged."""
    try:
        yield
    except Exception:
        traceback.print_exc()


@contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """W&B would keep an artifact's files in the user's data folder, apart from the offline run that needs them."""
    ours = "WANDB_DATA_DIR" not in os.environ
    os.environ.setdefault("WANDB_DATA_DIR", str(folder))
    try:
        yield
    finally:
        if ours:
            del os.environ["WANDB_DATA_DIR"]


def _settings() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # offline means that nothing leaves the machine
    return wandb.setup(wandb.Settings(silent=True)).settings


def _log(live: Any, history: Sequence[Figures]) -> None:
    for row in history:
        if row["epoch"] >= live.step:
            live.log(dict(row), step=int(row["epoch"]), commit=True)


def _log_outcome(live: Any, outcome: Outcome) -> None:
    if outcome.pictures:
        names = dict(enumerate(outcome.classes))
        # A key for each image, so that its panel shows that image across the runs.
        live.log({f"examples/{number}": _image(picture, names) for number, picture in enumerate(outcome.pictures)})
    live.summary.update(outcome.metrics | {"status": outcome.status})
    live.finish(exit_code=int(outcome.status != "finished"))


def _log_summary(live: Any, summary: Summary) -> None:
    from plotly.graph_objects import Figure

    names = list(dict.fromkeys(name for row in summary.rows for name in row))
    cells = [[row.get(name) for name in names] for row in summary.rows]
    table = wandb.Table(list(names), cells, allow_mixed_types=True)
    words = wandb.Html("".join(f"<p>{html.escape(line)}</p>" for line in summary.conclusion))
    plots = {f"report/{name}": wandb.Plotly(Figure(plot, _validate=False)) for name, plot in summary.plots.items()}
    live.log({"conclusion/words": words, "conclusion/variants": table} | plots)
    live.notes = " ".join(summary.conclusion)
    live.finish()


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
    return wandb.Image(picture.image, boxes=layers, file_type="jpg")
