"""One call of a command that makes run folders. It is the task function of Hydra's sweepers and launchers."""

import argparse
import pkgutil
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ssd_lightning.cli.arguments import console
from ssd_lightning.cli.composer import COMMAND_KEYS, Composer, task_overrides
from ssd_lightning.cli.spelling import refuse_misspelt
from ssd_lightning.cli.startup import importing, start_forkserver
from ssd_lightning.cli.yaml_files import check_top_level
from ssd_lightning.commands.names import ENTRIES
from ssd_lightning.config import Config, build, without
from ssd_lightning.errors import UserError
from ssd_lightning.runs.folder import Run
from ssd_lightning.sweep.jobs import Job

if TYPE_CHECKING:
    from ssd_lightning.sweep.command import Command

Batch = Sequence[Sequence[str]]
_OPTIONAL = {"eval": ("nms",), "anchors": ("augment", "seed")}  # top-level keys that a command's config may lack
_LOCAL = "ssd_lightning.sweep.local.LocalExecutor"


class Session:
    """From arguments to results.

    Args:
        arguments: As they were typed, from the command's name on.
        command: Unset: the one of that name.
    """

    def __init__(self, arguments: Sequence[str], options: argparse.Namespace, command: "Command | None" = None) -> None:
        self.arguments, self.name, self.options, self._command = arguments, arguments[0], options, command
        self.composer = Composer("eval" if self.name == "eval" else "train", options)
        self.entry = ENTRIES[self.name]
        self.translate = self.composer.translate
        self.console = console()
        self._jobs: dict[tuple[str, ...], Job] = {}

    def run(self) -> int:
        composer = self.composer
        typed = task_overrides(composer.master.hydra)
        if self.options.cfg == "job" and composer.swept:
            raise UserError(f"--cfg job prints one config: give {min(composer.swept)} one value.")
        if self.options.cfg:
            shown = composer.compose(typed) if self.options.cfg == "job" else composer.master
            print(OmegaConf.to_yaml(shown), end="")
            return 0
        if "out" not in composer.fixed:
            raise UserError("out cannot be swept: give it one folder, which gets a folder for each run.")
        self._dry_run, reuse = self._flag("dry_run"), self._flag("reuse")
        if composer.sweeping and self.name in ("data", "explain", "lr"):
            raise UserError(f"ssd {self.name} does not sweep: remove -m, and give each key one value.")
        refuse_misspelt(composer, self.entry.keys)
        launcher = composer.setting("hydra.launcher")
        ours = launcher["_target_"].endswith(".GroupLauncher")
        if composer.sweeping and ours and launcher["executor"] == _LOCAL and self.name != "anchors":
            start_forkserver()

        with importing():
            from ssd_lightning.sweep.sweep import Sweep

            command = self._command or pkgutil.resolve_name(f"ssd_lightning.commands.{self.entry.command}")()
        settings = without(launcher, "executor") | {"_target_": launcher["executor"]} if ours else {"_target_": _LOCAL}
        executor, out = build(settings, "hydra.launcher"), Path(str(composer.setting("out"))).expanduser().resolve()
        with Sweep(command, executor, out, not composer.sweeping, self.console, reuse) as self.sweep:
            try:
                if composer.sweeping:
                    composer.hydra.multirun(composer.name, self, composer.overrides, with_log_configuration=False)
                    if not self._jobs:
                        raise UserError("The sweeper planned no variants: check the hydra.sweeper settings.")
                elif self.prepare([typed]):
                    self.sweep.run([self._job(typed)], here=not executor.machine.remote)
            except (KeyboardInterrupt, SystemExit):  # Lightning turns the first into the second
                if self.sweep.runs:
                    self._say_how_to_resume(out, executor.machine.remote)
                return 130
            finally:
                self.sweep.write_results()
            return int(bool(self.sweep.runs) and not self.sweep.report())

    def prepare(self, batch: Batch) -> bool:
        """Checks a batch of jobs, and gives them their folders. False if this is only a dry run."""
        new = [overrides for overrides in batch if self._key(overrides) not in self._jobs]
        jobs = [self._job(overrides) for overrides in new]
        self.sweep.check(jobs)
        if self._dry_run:
            self.sweep.describe(jobs)
            return False
        self.sweep.enrol(jobs)
        return True

    def launch(self, batch: Batch) -> list[float]:
        """What our launcher calls."""
        if not self.prepare(batch):
            raise UserError("dry_run=true stops a search after its first batch: remove it to train.")
        return [_score(run) for run in self.sweep.run([self._job(overrides) for overrides in batch])]

    def __call__(self, config: DictConfig) -> float:
        """What any other launcher calls, for one job."""
        overrides = task_overrides(cast(DictConfig, HydraConfig.get()))
        self.prepare([overrides])
        return _score(self.sweep.run([self._job(overrides)], here=True)[0])

    def _flag(self, key: str) -> bool | None:
        value = self.composer.setting(key)
        if key in self.composer.swept or not isinstance(value, bool | None):
            raise UserError(f"{key} is a setting of the whole command: give it one value, true or false.")
        return value

    def _key(self, overrides: Sequence[str]) -> tuple[str, ...]:
        texts = (text if text.startswith(("++", "~")) else self.translate(text) for text in overrides)
        return tuple(text for text in texts if not text.startswith("hydra"))

    def _job(self, overrides: Sequence[str]) -> Job:
        key = self._key(overrides)
        if key not in self._jobs:
            command, parsed = self.sweep.command, [self.composer.parse(text) for text in key]
            given = {o.key_or_group: self.composer.as_typed(o.value()) for o in parsed if not o.is_delete()}
            config = command.complete(self._composed(key), given)
            typed = [name for name in given if name not in (*self.composer.groups, *COMMAND_KEYS)]
            swept = {name: value for name, value in given.items() if name not in self.composer.fixed}
            self._jobs[key] = job = Job.of(config, self.entry.keys, typed, swept)
            job.typed_keys = [name for name in given if name not in COMMAND_KEYS]
            # A checkpoint brings its own settings for the groups that are not typed.
            names = self.composer.chosen_names(key).items()
            job.choices = {group: name for group, name in names if group in given or "checkpoint" not in given}
        return self._jobs[key]

    def _composed(self, overrides: Sequence[str]) -> Config:
        config = self.composer.compose(overrides)
        # Most commands start from a training's config, and take the part of it that they read.
        base = ENTRIES["eval" if self.name == "eval" else "train"].keys
        required = [key for key in self.entry.keys if key in base and key not in _OPTIONAL.get(self.name, ())]
        check_top_level(config, self.composer.unresolved(overrides), (*base, *self.entry.keys, *COMMAND_KEYS), required)
        return config

    def _say_how_to_resume(self, out: Path, remote: bool) -> None:
        command = shlex.join(
            ["ssd", *(text for text in self.arguments if not text.lstrip("+").startswith("out=")), f"out={out}"]
        )
        what = "The cluster's jobs go on. To follow them again" if remote else "To resume from the last finished epoch"
        print(f"Stopped. {what}: {command}", file=sys.stderr)


def _score(run: Run) -> float:
    """What a search maximises. A run that did not finish scores as one that detects nothing."""
    return run.metrics.get(run.config.get("monitor", ""), 0.0)
