"""Hydra's side of a command: from typed arguments to resolved configs."""

import argparse
import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from ssd_lightning.cli.arguments import new_out
from ssd_lightning.cli.grammar import FILE_PREFIX, check_grid, check_sweep, named_choices, without_glob
from ssd_lightning.cli.overrides import for_hydra, quoted
from ssd_lightning.cli.yaml_files import load_choice
from ssd_lightning.config import Config, without
from ssd_lightning.errors import UserError, suggest
from ssd_lightning.files import digest

# These are settings of the whole command, and of no run.
COMMAND_KEYS = ("out", "dry_run", "reuse")
_GRID_SWEEPERS = (".GridSweeper", ".BasicSweeper")
_YAML = (".yaml", ".yml")
# Run folders are ours to make and fill, after the checks.
_QUIET = (
    *("hydra.run.dir=.", "hydra.sweep.dir=${out}", "hydra.sweep.subdir=.", "hydra.output_subdir=null"),
    *("hydra.job.chdir=false", "hydra/job_logging=none", "hydra/hydra_logging=none"),
)


class Composer:
    """Composes one command's configs.

    Attributes:
        master: The config without the swept keys, and with Hydra's own.
        swept, fixed: The keys that the command line gives several values, and one.
        sweeping: Whether this is a multirun.
    """

    def __init__(self, command: str, options: argparse.Namespace) -> None:
        search_path = create_config_search_path("pkg://ssd_lightning.conf")
        if options.config_dir:
            if not Path(options.config_dir).is_dir():
                raise UserError(
                    f"--config-dir {options.config_dir} is not a folder: name the one with your YAML files."
                )
            search_path.prepend("command-line", f"file://{Path(options.config_dir).resolve()}", anchor="schema")
        GlobalHydra.instance().clear()
        self.hydra = Hydra.create_main_hydra2("ssd", search_path)
        self.name, self.sweeping = options.config_name or command, options.multirun
        self._all_groups = set(self.hydra.list_all_config_groups())
        self.groups = self._all_groups if command == "train" else set()
        self._parser = OverridesParser.create(self.hydra.config_loader)
        self._files: dict[str, str] = {}
        self._parsed: dict[str, Override] = {}
        self._chosen_names: dict[tuple[str, ...], dict[str, Any]] = {}
        self._by_choices: dict[tuple[str, ...], DictConfig] = {}

        typed = [self.translate(argument) for argument in options.overrides]
        typed = list({self.parse(text).key_or_group: text for text in typed}.values())  # the last of a key counts
        keys = {self.parse(text).key_or_group for text in typed}
        if "out" not in keys:
            typed.append(f"++out={quoted(str(new_out()))}")
        ours = ["hydra/sweeper=grid", "hydra/launcher=local"] if options.config_name else []
        self.overrides = [*_QUIET, *(default for default in ours if default.partition("=")[0] not in keys), *typed]
        self.swept = {self.parse(text).key_or_group for text in typed if self.parse(text).is_sweep_override()}
        self.fixed = {self.parse(text).key_or_group for text in typed} - self.swept
        with explained():
            self.master = self.hydra.compose_config(self.name, self.overrides, RunMode.MULTIRUN)
        if "direction" in self.master.hydra.sweeper and "hydra.sweeper.direction" not in keys:
            self.overrides.append("hydra.sweeper.direction=maximize")  # every monitor is a score, and no loss
        self.sweeping |= self.master.hydra.mode == RunMode.MULTIRUN
        if not self.sweeping and self.swept:
            raise UserError(f"{min(self.swept)} has several values: add -m to sweep them, or write a list as '[a,b]'.")
        if self.sweeping:
            params = self.setting("hydra.sweeper.params") or {}
            texts = [*(self.translate(f"{key}={values}") for key, values in params.items()), *typed]
            overrides = [self.parse(text) for text in texts]
            if self.master.hydra.sweeper._target_.endswith(_GRID_SWEEPERS):
                check_grid(overrides)
            if self.setting("hydra.sweeper.n_trials") == 0:
                raise UserError("hydra.sweeper.n_trials is 0, so nothing would run: give it a number of trials.")

    def translate(self, argument: str) -> str:
        group, _, value = argument.partition("=")
        if group in self._all_groups - self.groups and not group.startswith("hydra"):
            raise UserError(f"This command takes no choice of {group}: set its keys one by one, as {group}.KEY=VALUE.")
        if group in self.groups and value.startswith("["):
            raise UserError(f"{argument} is a list: to sweep those choices, add -m and leave out the brackets.")
        if group == "data" and "/" in value and Path(value).exists() and not value.endswith(_YAML):
            raise UserError(f"{argument} is not a choice of data: to name a data set, write data.root={value}.")
        if group in self.groups and any(suffix in value for suffix in _YAML):
            choices = [value] if Path(value).is_file() else value.split(",")
            argument = f"{group}={','.join(self._choice(group, choice) for choice in choices)}"
        return without_glob(self.parse(for_hydra(argument, self.groups, self.sweeping)))

    def as_typed(self, value: Any) -> Any:
        return self._files.get(value, value) if isinstance(value, str) else value

    def _choice(self, group: str, choice: str) -> str:
        """A YAML file anywhere is a choice too, under a name that Hydra's grammar takes."""
        if not choice.endswith(_YAML):
            return choice
        name, package = FILE_PREFIX + digest(choice), "_global_" if group == "experiment" else None
        with explained():
            ConfigStore.instance().store(name, OmegaConf.create(load_choice(group, choice)), group, package)
        self._files[name] = choice
        return name

    def parse(self, override: str) -> Override:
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

    def compose(self, overrides: Sequence[str]) -> Config:
        """One job's resolved config."""
        values = [self.parse(text) for text in overrides if text.startswith("++")]
        with explained():
            config = copy.deepcopy(self._chosen(_choices_in(overrides)))
            for override in values:
                OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)
            return without(cast(Config, OmegaConf.to_container(config, resolve=True)), *COMMAND_KEYS)

    def chosen_names(self, overrides: Sequence[str]) -> dict[str, Any]:
        """Returns the name of each config group's choice, typed or not, for a job that has been composed."""
        return self._chosen_names[_choices_in(overrides)]

    def unresolved(self, overrides: Sequence[str]) -> Config:
        """What the YAML files give for the choices of groups among these overrides."""
        with explained():
            return cast(Config, OmegaConf.to_container(self._chosen(_choices_in(overrides))))

    def _chosen(self, choices: tuple[str, ...]) -> DictConfig:
        """Composing is slow, so it is done once for each choice of groups."""
        if choices not in self._by_choices:
            composed = self.hydra.config_loader.load_sweep_config(self.master, list(choices))
            self._by_choices[choices] = OmegaConf.masked_copy(composed, [str(k) for k in composed if k != "hydra"])
            self._chosen_names[choices] = {
                group: self.as_typed(name)
                for group, name in composed.hydra.runtime.choices.items()
                if not group.startswith(("hydra/", "logger"))
            }
        return self._by_choices[choices]

    def setting(self, key: str) -> Any:
        """One of the whole command's, which cannot be swept."""
        with explained():
            value = OmegaConf.select(self.master, key)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _choices_in(overrides: Sequence[str]) -> tuple[str, ...]:
    return tuple(text for text in overrides if not text.startswith("++"))


def task_overrides(hydra: DictConfig) -> list[str]:
    """From Hydra's part of a config, as they were given: reading them as values would undo their escapes."""
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))


@contextmanager
def explained() -> Iterator[None]:
    """Hydra's and OmegaConf's errors are a user's mistakes."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if not group:
            raise UserError(f"There is no config named {name}: check --config-name and --config-dir.") from None
        options = named_choices(error.options or [])
        raise UserError(f"{group}={name} is not a choice: {suggest(name, options)}") from None
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        text = re.split(r"\n\s*(?:full_key|Config search path)", str(error))[0]
        key = f" at {error.full_key}" if isinstance(error, OmegaConfBaseException) and error.full_key else ""
        raise UserError(f"The config cannot be composed{key} ({' '.join(text.split())}): correct it.") from None
