"""Logs runs to Weights & Biases. Only this module and `wandb_workspace` know about it."""

import html
import math
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal, NamedTuple

import wandb

from ssd_lightning.errors import UserError, describe
from ssd_lightning.evaluation.examples import Picture
from ssd_lightning.files import digest, write_text
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.runs.folder import Metrics, Run
from ssd_lightning.runs.loggers import Logger, RunResult, Summary
from ssd_lightning.runs.redaction import redacted, without_paths
from ssd_lightning.runs.wandb_columns import columns, short_name
from ssd_lightning.settings import Positive, Whole, checked
from ssd_lightning.structures import Detections

Mode = Literal["online", "offline"]


_CHECK_SECONDS = 5  # a check that gets no answer is skipped, so it does not wait long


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
        images: How many validation images to upload, with their boxes.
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
        images: Whole = 0,
    ) -> None:
        self.project, self.entity, self.group, self.tags, self.patience = project, entity, group, tags, patience
        for key, setting in (("project", {"project": project}), ("tags", {"run_tags": tuple(tags)})):
            try:
                wandb.Settings.model_validate(setting)
            except (wandb.Error, ValueError) as error:
                raise UserError(f"is refused by W&B ({describe(error)}): change it.", key) from None
        self.offline, self.checkpoints, self.images = offline, checkpoints, images
        self._live: Any = None  # the online run, while it is open
        self._next_epoch = 0  # the first that it lacks
        self._went_online = False

    def check(self) -> None:
        if self.offline:
            return
        with _temporary_service():
            try:
                if _logged_in():
                    self._check_entity(wandb.Api(timeout=math.ceil(min(self.patience, _CHECK_SECONDS))))
            except wandb.errors.AuthenticationError as error:
                # W&B raises this for a service that does not answer too, with that failure as the cause.
                response = getattr(error.__cause__, "response", None)
                if error.__cause__ is None or getattr(response, "http_status", None) == HTTPStatus.UNAUTHORIZED:
                    raise UserError(
                        f"W&B refuses your API key ({describe(error)}): correct WANDB_API_KEY, "
                        "run 'wandb login --relogin', or add logger.offline=true."
                    ) from None

    def start(self, run: Run) -> None:
        self._connect(_run_info(run))

    def update(self, run: Run, history: Sequence[Metrics]) -> None:
        if self._live is not None:
            with _ignoring_errors():
                self._log(self._live, history)

    def finish(self, run: Run, history: Sequence[Metrics], result: RunResult) -> None:
        def write(live: Any) -> None:
            self._log(live, history)
            if self.checkpoints and result.status == "finished":
                live.log_artifact(_artifact(run))
            _log_result(live, result)

        self._finish(_run_info(run), write)

    def close(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            with _ignoring_errors():
                live.finish(exit_code=1)

    def conclude(self, summary: Summary) -> None:
        info = _RunInfo(summary.folder, summary.id, "summary", summary.folder.name, "summary", dict)
        with _ignoring_errors():
            self._connect(info)
            if self._live is not None:
                _save_workspace(summary, self._live)
        self._finish(info, lambda live: _log_summary(live, summary))

    def _check_entity(self, api: Any) -> None:
        """Refuses an entity that does not exist. Whether it takes this user's runs shows only when one is opened."""
        entity, unknown = self.entity or _settings().entity, False
        with suppress(Exception):  # no answer is no refusal
            try:
                if entity and entity != api.default_entity:
                    api.team(entity)
            except KeyError:  # what W&B's client makes of the answer that there is no such entity
                unknown = True
        if unknown:
            raise UserError(f"W&B has no user or team named {entity}: correct logger.entity or WANDB_ENTITY.")

    def _connect(self, info: "_RunInfo") -> None:
        """Opens the online run, if there is a login and the service answers. A refusal raises a `UserError`."""
        global _unreachable
        if self.offline or _unreachable:
            return
        started = time.monotonic()
        try:
            if _logged_in():
                self._went_online = True
                self._live = self._open(info, "online")
                self._next_epoch = self._live.step
        except Exception as error:
            # W&B retries whatever may pass until its time is up, so an error that comes sooner is a refusal.
            if isinstance(error, wandb.errors.CommError) and time.monotonic() - started < self.patience:
                raise UserError(
                    f"W&B refuses this run ({describe(error)}): check logger.entity, logger.project and your API key, "
                    "or add logger.offline=true."
                ) from None
            traceback.print_exc()
            _unreachable = True

    def _finish(self, info: "_RunInfo", write: Callable[[Any], None]) -> None:
        """Calls `write` to log what is left and finish the run: the online one, or failing that an offline one."""
        with _staging_in(info.folder / "wandb"):
            if self._live is not None:
                with _ignoring_errors():
                    write(self._live)
                    self._live = None
                    return
                self.close()
            with _ignoring_errors():
                if _settings().mode != "disabled":
                    for stale in info.folder.glob("wandb/offline-run-*"):
                        shutil.rmtree(stale)
                    self._live, self._next_epoch = self._open(info, "offline"), 0
                    write(self._live)
                    self._live = None
            self.close()

    def _log(self, live: Any, history: Sequence[Metrics]) -> None:
        for row in history:
            if (epoch := int(row["epoch"])) >= self._next_epoch:
                live.log(dict(row), step=epoch, commit=True)
                self._next_epoch = epoch + 1

    def _request_stop(self) -> None:
        self.stop_requested = True

    def _open(self, info: "_RunInfo", mode: Mode) -> Any:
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
            save_code=False,
            program="ssd",  # by default its absolute path
            stop_fn=self._request_stop,  # by default W&B interrupts the process, with all of its runs
        )
        agents_run = _settings().sweep_id and _settings().run_id  # a sweep agent names its run
        group = self.group or _settings().run_group or info.sweep
        # W&B does not free the id of an online run that it failed to open or finish.
        return wandb.init(
            project=self.project or _settings().project or "ssd_lightning",
            entity=self.entity,
            group=group,
            tags=list(self.tags) or None,
            name=info.name,
            job_type=info.job,
            id=(agents_run or info.id) + ("-offline" if mode == "offline" and self._went_online else ""),
            resume="allow" if mode == "online" else None,
            config=info.config() | {"group_id": digest(group)},  # a filter cannot hold every group's name
            dir=info.folder,
            mode=mode,
            reinit="create_new",
            settings=settings,
        )


_unreachable = False  # spares the runs that this process has yet to open the wait


class _RunInfo(NamedTuple):
    folder: Path
    id: str
    name: str
    sweep: str
    job: str
    config: Callable[[], dict[str, Any]]


def _run_info(run: Run) -> _RunInfo:
    name = short_name(run.swept) or run.sweep
    return _RunInfo(run.folder, run.tracking_id, name, run.sweep, "train", lambda: columns(run))


def _save_workspace(summary: Summary, live: Any) -> None:
    """Saves a view of the sweep, once for each set of swept keys, so that a user's changes to it are kept."""
    from ssd_lightning.runs.wandb_workspace import sweep_workspace  # which takes a second to import

    subject = live.entity, live.project, live.group, summary.monitor, sorted(summary.keys)
    link = summary.folder / "wandb" / f"workspace-{digest(*subject)}.txt"
    if not link.exists():
        write_text(link, sweep_workspace(summary, live.entity, live.project, live.group).save().url)
    print(f"W&B workspace: {link.read_text(encoding='utf-8')}")


@contextmanager
def _ignoring_errors() -> Iterator[None]:
    """Prints and swallows any error, so that W&B cannot end a training. The run's folder has all that was logged."""
    try:
        yield
    except Exception:
        traceback.print_exc()


@contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """Makes W&B keep an artifact's files beside the offline run that needs them, and not in the user's data folder."""
    ours = "WANDB_DATA_DIR" not in os.environ
    os.environ.setdefault("WANDB_DATA_DIR", str(folder))
    try:
        yield
    finally:
        if ours:
            del os.environ["WANDB_DATA_DIR"]


def _settings() -> Any:
    return wandb.setup(wandb.Settings(silent=True)).settings


def _logged_in() -> bool:
    return _settings().mode == "online" and wandb.login(prompt=False, verify=False)


@contextmanager
def _temporary_service() -> Iterator[None]:
    """Ends W&B's helper process again, unless it ran before. Workers would inherit it, and each needs its own."""
    ours = "WANDB_SERVICE" not in os.environ
    try:
        yield
    finally:
        if ours:
            wandb.teardown()


def _artifact(run: Run) -> Any:
    copy = run.folder / "wandb" / run.best.name
    without_paths(Checkpoint.load(run.best, trust=True)).save(copy)
    artifact = wandb.Artifact(f"detector-{run.tracking_id}", "model", metadata=redacted(run.swept))
    artifact.add_file(str(copy), skip_cache=True, policy="immutable")
    return artifact


def _log_result(live: Any, result: RunResult) -> None:
    if result.pictures:
        names = dict(enumerate(result.classes))
        # A key for each image, so that its panel shows that image across the runs.
        live.log({f"examples/{number}": _image(picture, names) for number, picture in enumerate(result.pictures)})
    live.summary.update(result.metrics | {"status": result.status})
    live.finish(exit_code=int(result.status not in ("finished", "stopped")))


def _log_summary(live: Any, summary: Summary) -> None:
    from plotly.graph_objects import Figure

    rows, conclusion, plots = redacted([summary.rows, summary.conclusion, summary.plots])
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[row.get(name) for name in names] for row in rows]
    table = wandb.Table(list(names), cells, allow_mixed_types=True)
    words = wandb.Html("".join(f"<p>{html.escape(line)}</p>" for line in conclusion))
    panels = {f"report/{name}": wandb.Plotly(Figure(plot, _validate=False)) for name, plot in plots.items()}
    live.log({"conclusion/words": words, "conclusion/variants": table} | panels)
    live.notes = " ".join(conclusion)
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
