"""Composes a command's configs with Hydra, and turns each set of overrides into a job."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from ssd_lightning.composition.combinations import combinations
from ssd_lightning.composition.hydra_internals import config_loader, hydra_context
from ssd_lightning.composition.overrides import (
    FILE_PREFIX,
    check_grid,
    check_sweep,
    for_hydra,
    named_choices,
    quoted,
    without_glob,
)
from ssd_lightning.composition.yaml_files import check_top_level, load_choice
from ssd_lightning.config import Config, build, without
from ssd_lightning.errors import UserError, suggest
from ssd_lightning.files import digest
from ssd_lightning.runs.folder import new_out
from ssd_lightning.sweep.jobs import TRAINING_KEYS, Job

if TYPE_CHECKING:
    from ssd_lightning.sweep.command import Command

_COMMAND_KEYS = ("out", "dry_run", "reuse")  # settings of the whole command, and of no run
_YAML = (".yaml", ".yml")
# Run folders are ours to make and fill, after the checks.
_HYDRA_WRITES_NOTHING = (
    *("hydra.run.dir=.", "hydra.sweep.subdir=.", "hydra.output_subdir=null"),
    *("hydra.job.name=ssd", "hydra.job.chdir=false", "hydra/job_logging=none", "hydra/hydra_logging=none"),
)


class Composer:
    """Holds one command's overrides, and composes the config of each of its jobs.

    Args:
        base: The shipped config that the command starts from, "train" or "eval".
        arguments: The KEY=VALUE arguments, as they were typed.
        config_dir: A folder with further YAML files.
        config_name: A config to start from in place of `base`.

    Attributes:
        typed: The arguments in Hydra's grammar, without Hydra's own keys.
        master: The config without the swept keys, and with Hydra's own.
    """

    def __init__(
        self,
        base: str,
        arguments: Sequence[str],
        multirun: bool = False,
        config_dir: Path | None = None,
        config_name: str | None = None,
    ) -> None:
        if config_dir and not config_dir.is_dir():
            raise UserError(f"--config-dir {config_dir} is not a folder: name the one with your YAML files.")
        self.base, self.multirun = base, multirun
        self._loader = config_loader(config_dir)
        self._parser = OverridesParser.create(self._loader)
        self._groups = set(self._groups_below(""))
        self._files: dict[str, str] = {}  # the paths of YAML files, by the name of the choice that stands for each
        self._parsed: dict[str, Override] = {}
        self._composed: dict[tuple[str, ...], tuple[DictConfig, dict[str, Any]]] = {}

        # The last override of a key counts. A config of the user's own may not name our sweeper and launcher.
        defaults = ["hydra/sweeper=grid", "hydra/launcher=local"] if config_name else []
        overrides = {self._parse(text).key_or_group: text for text in map(self._translate, [*defaults, *arguments])}
        if overrides.get("out", "++out=null") == "++out=null":
            overrides["out"] = f"++out={quoted(str(new_out()))}"
        self.typed = [text for key, text in overrides.items() if not key.startswith("hydra")]
        self._swept = {key for key, text in overrides.items() if self._parse(text).is_sweep_override()}
        self._fixed = overrides.keys() - self._swept
        if "out" in self._swept:
            raise UserError("out cannot be swept: give it one folder, which gets a folder for each run.")
        with _explained():
            texts = [*_HYDRA_WRITES_NOTHING, *overrides.values()]
            self.master = self._loader.load_configuration(config_name or base, texts, RunMode.MULTIRUN)
        self.master.hydra.sweep.dir = str(self.out).replace("${", "\\${")
        self.multirun |= self.master.hydra.mode == RunMode.MULTIRUN
        self._check_sweeper(direction_is_typed="hydra.sweeper.direction" in overrides)

    @property
    def out(self) -> Path:
        return Path(str(self.setting("out"))).expanduser().resolve()

    @property
    def searches(self) -> bool:
        """Whether a sweeper plugin chooses the jobs, batch by batch. Otherwise they are those of `grid`."""
        target = self.master.hydra.sweeper.get("_target_", "")
        return self.multirun and target.startswith("hydra_plugins.")

    @cached_property
    def context(self) -> HydraContext:
        return hydra_context(self._loader, self.master)

    def setting(self, key: str) -> Any:
        """Returns a setting of the whole command."""
        with _explained():
            value = OmegaConf.select(self.master, key)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

    def own_sweeper(self) -> Any:
        """Returns our sweeper, such as the race, that decides which jobs of `grid` run. None stands for all."""
        node = without(self.setting("hydra.sweeper"), "params", "paired", "one_key_at_a_time")
        if not node.get("_target_", "").startswith("ssd_lightning."):
            return None
        if not self.multirun:
            raise UserError("This hydra/sweeper chooses the variants of a sweep: add -m.")
        return build(node, "hydra.sweeper")

    def flag(self, key: str) -> bool | None:
        value = self.setting(key)
        if key in self._swept or not isinstance(value, bool | None):
            raise UserError(f"{key} is a setting of the whole command: give it one value, true or false.")
        return value

    def grid(self) -> list[tuple[str, ...]]:
        """Returns the overrides of each job: by default, one for every combination of the swept values."""
        overrides = self._grid_overrides()
        values = {
            override.key_or_group: [f"{override.get_key_element()}={each}" for each in override.sweep_string_iterator()]
            if override.is_sweep_override()
            else [str(override.input_line)]
            for override in overrides
        }
        swept = [override.key_or_group for override in overrides if override.is_sweep_override()]
        sweeper = self.setting("hydra.sweeper")
        return combinations(values, swept, sweeper.get("paired"), sweeper.get("one_key_at_a_time", False))

    def job(self, overrides: Sequence[str], command: "Command") -> Job:
        """Returns the job that these overrides describe, with its config completed by the command."""
        overrides = [text if text.startswith(("+", "~")) else self._translate(text) for text in overrides]
        parsed = [override for override in map(self._parse, overrides) if not override.is_delete()]
        values = {override.key_or_group: self._as_typed(override.value()) for override in parsed}
        values = without(values, *_COMMAND_KEYS)
        config, (from_files, choices) = self.compose(overrides), self._compose_groups(overrides)
        keys = (*command.required_keys, *command.optional_keys)
        # Most commands start from a training's config, and take the part of it that they read.
        known = (*keys, *_COMMAND_KEYS, *(TRAINING_KEYS if self.base == "train" else ()))
        check_top_level(config, cast(Config, OmegaConf.to_container(from_files)), known, command.required_keys)
        job = Job(
            command.complete(config, values),
            swept={key: value for key, value in values.items() if key not in self._fixed},
            typed=[key for key in values if key not in self._groups],
            typed_keys=list(values),
            # A checkpoint brings its own settings for the groups that are not typed.
            choices={group: name for group, name in choices.items() if group in values or "checkpoint" not in values},
        )
        job.drop_unread_keys(keys)
        return job

    def compose(self, overrides: Sequence[str]) -> Config:
        """Returns one job's resolved config."""
        with _explained():
            config = copy.deepcopy(self._compose_groups(overrides)[0])
            for override in (self._parse(text) for text in overrides if text.startswith("++")):
                OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)
            return without(cast(Config, OmegaConf.to_container(config, resolve=True)), *_COMMAND_KEYS)

    def as_yaml(self, part: str) -> str:
        """Returns what `--cfg` prints."""
        if part == "job" and self._swept:
            raise UserError(f"--cfg job prints one config: give {min(self._swept)} one value.")
        return OmegaConf.to_yaml(self.compose(self.typed) if part == "job" else self.master)

    @contextmanager
    def calling_callbacks(self) -> Iterator[None]:
        """Tells the user's `hydra.callbacks` of a multirun's start and end."""
        arguments = {"config": self.master, "config_name": self.master.hydra.job.config_name}
        if self.multirun:
            self.context.callbacks.on_multirun_start(**arguments)
        yield
        if self.multirun:
            self.context.callbacks.on_multirun_end(**arguments)

    def _check_sweeper(self, direction_is_typed: bool) -> None:
        if self._swept and not self.multirun:
            raise UserError(f"{min(self._swept)} has several values: add -m to sweep them, or write a list as '[a,b]'.")
        overrides = self._grid_overrides()
        if not self.searches:
            check_grid(overrides)
            self.grid()  # refuses a sweep that is too large, before the libraries are imported
        if self.setting("hydra.sweeper.n_trials") == 0:
            raise UserError("hydra.sweeper.n_trials is 0, so nothing would run: give it a number of trials.")
        if "direction" in self.master.hydra.sweeper and not direction_is_typed:
            self.master.hydra.sweeper.direction = "maximize"  # every monitor is a score, and no loss

    def _grid_overrides(self) -> list[Override]:
        """Returns the overrides in `hydra.sweeper.params` and the typed ones, which replace them."""
        params = (self.setting("hydra.sweeper.params") or {}) if self.multirun else {}
        texts = [*(self._translate(f"{key}={values}") for key, values in params.items()), *self.typed]
        return list({override.key_or_group: override for override in map(self._parse, texts)}.values())

    def _compose_groups(self, overrides: Sequence[str]) -> tuple[DictConfig, dict[str, Any]]:
        """Returns what the YAML files give, and the name of each group's choice. It is slow, so it is cached."""
        choices = tuple(text for text in overrides if not text.startswith("++"))
        if choices not in self._composed:
            with _explained():
                config = self._loader.load_sweep_config(self.master, list(choices))
            names = {
                group: self._as_typed(name)
                for group, name in config.hydra.runtime.choices.items()
                if not group.startswith(("hydra/", "logger"))
            }
            self._composed[choices] = OmegaConf.masked_copy(config, [str(k) for k in config if k != "hydra"]), names
        return self._composed[choices]

    def _translate(self, argument: str) -> str:
        """Returns a typed argument in Hydra's grammar."""
        group, _, value = argument.partition("=")
        if self.base == "eval":  # which has no choice to replace, so it adds the sign itself
            group = group.lstrip("+")
        if group in self._groups and not group.startswith("hydra"):
            argument = self._choice_override(group, value)
        return without_glob(self._parse(for_hydra(argument, self._groups, self.multirun)))

    def _choice_override(self, group: str, value: str) -> str:
        if self.base == "eval" and group != "nms":
            raise UserError(f"This command takes no choice of {group}: set its keys one by one, as {group}.KEY=VALUE.")
        if value.startswith("["):
            raise UserError(f"{group}={value} is a list: to sweep those choices, add -m and leave out the brackets.")
        if group == "data" and "/" in value and Path(value).exists() and not value.endswith(_YAML):
            raise UserError(f"data={value} is not a choice of data: to name a data set, write data.root={value}.")
        if any(suffix in value for suffix in _YAML):
            choices = [value] if Path(value).is_file() else value.split(",")
            value = ",".join(self._store_file(group, each) if each.endswith(_YAML) else each for each in choices)
        return f"+{group}={value}" if self.base == "eval" else f"{group}={value}"

    def _store_file(self, group: str, file: str) -> str:
        """Makes a YAML file a choice of a group, and returns a name for it that Hydra's grammar takes."""
        name, package = FILE_PREFIX + digest(file), "_global_" if group == "experiment" else None
        with _explained():
            ConfigStore.instance().store(name, OmegaConf.create(load_choice(group, file)), group, package)
        self._files[name] = file
        return name

    def _as_typed(self, value: Any) -> Any:
        return self._files.get(value, value) if isinstance(value, str) else value

    def _groups_below(self, parent: str) -> Iterator[str]:
        for name in self._loader.list_groups(parent):
            if name != "__pycache__":
                yield (group := f"{parent}/{name}" if parent else name)
                yield from self._groups_below(group)

    def _parse(self, override: str) -> Override:
        if override not in self._parsed:
            try:
                [parsed] = self._parser.parse_overrides([override])  # `parse_override` would not let a glob work
            except (OverrideParseException, HydraException) as error:
                remedy = "close its brackets, or put quotes around text with spaces or signs"
                if reason := re.search(r"while evaluating .*?': (.*)", str(error)):
                    remedy = f"correct its function ({reason[1]}), or put quotes around it if it is text"
                raise UserError(f"{override.lstrip('+')} cannot be parsed: {remedy}.") from None
            check_sweep(parsed)
            self._parsed[override] = parsed
        return self._parsed[override]


@contextmanager
def _explained() -> Iterator[None]:
    """Turns Hydra's and OmegaConf's errors into a `UserError`."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if not group:
            raise UserError(f"There is no config named {name}: check --config-name and --config-dir.") from None
        options = named_choices(error.options or [])
        own = f"For your own {group}/{name}.yaml, name its folder with --config-dir (config_dir= in Python)."
        raise UserError(f"{group}={name} is not a choice: {suggest(name, options)} {own}") from None
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        text = re.split(r"\n\s*(?:full_key|Config search path)", str(error))[0]
        key = f" at {error.full_key}" if isinstance(error, OmegaConfBaseException) and error.full_key else ""
        raise UserError(f"The config cannot be composed{key} ({' '.join(text.split())}): correct it.") from None
