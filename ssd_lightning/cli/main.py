"""The entry point. It imports nothing heavy until there is work to do."""

import argparse
import importlib
import os
import pkgutil
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ssd_lightning.cli.help import COMMANDS, GENERAL
from ssd_lightning.errors import UserError, suggest
from ssd_lightning.process import importing, start_forkserver

_PRUNING = "anchors prune=true"
# The commands that compose a config and make run folders, by their module and class in `commands/`.
_JOB_COMMANDS = {
    "train": "train:Train",
    "promote": "promote:Promote",
    "eval": "evaluate:Eval",
    "data": "data:CheckData",
    "anchors": "anchors:EvaluateAnchors",
    _PRUNING: "prune:PruneAnchors",
    "explain": "explain:Explain",
    "lr": "lr:FindRate",
}
# Those of them that take a sweep, and sweep over its best checkpoints.
_FINALIST_COMMANDS = {"promote": "promote:Promote", "eval": "evaluate_sweep:EvalSweep"}


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status: 0, 1 if a run did not finish, 2 for a user's mistake, 130 when interrupted."""
    name = arguments[0] if arguments else "--help"
    if {"-h", "--help"} & {name, *arguments}:
        print(COMMANDS.get(name, GENERAL), end="")
        return 0
    try:
        if name not in COMMANDS:
            raise UserError(f"{name} is not a command: {suggest(name, COMMANDS)}")
        if name in _JOB_COMMANDS:
            return _run_jobs(name, arguments[1:])
        with importing():
            module = importlib.import_module(f"ssd_lightning.commands.{name}")
        return module.run(arguments[1:])
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run_jobs(name: str, arguments: Sequence[str]) -> int:
    from ssd_lightning.composition.composer import Composer

    options = _parser(name).parse_intermixed_args(arguments)
    command = None
    if name == "promote" or (name == "eval" and any(map(_names_a_sweep, options.overrides))):
        with importing():
            finalists_command = _command_class(_FINALIST_COMMANDS[name])
        command, options.overrides = finalists_command.from_arguments(options.overrides)
        options.multirun = True
    if name == "anchors" and any(map(_asks_to_prune, options.overrides)):
        name = _PRUNING
    base = "eval" if name in ("eval", _PRUNING) else "train"
    composer = Composer(base, options.overrides, options.multirun, options.config_dir, options.config_name)
    if options.cfg:
        print(composer.as_yaml(options.cfg), end="")
        return 0
    if composer.multirun and name in ("data", "explain", "lr", _PRUNING):
        raise UserError(f"ssd {name} does not sweep: remove -m, and give each key one value.")
    launcher = composer.setting("hydra.launcher._target_")
    if composer.multirun and name != "anchors" and launcher.endswith("LocalExecutor"):
        start_forkserver()  # now, so that it imports its libraries while we import ours
    with importing():
        from ssd_lightning.api import run_command
        from ssd_lightning.hardware import keep_freed_memory

        command = command or _command_class(_JOB_COMMANDS[name])()
    keep_freed_memory(unlimited=True)
    try:
        return 0 if run_command(command, composer) else 1
    except (KeyboardInterrupt, SystemExit):  # Lightning turns the first into the second
        if (composer.out / ".lock").exists():  # the runs have their folders
            _say_how_to_resume([name.split()[0], *arguments], composer.out, on_cluster="Slurm" in launcher)
        return 130


def _asks_to_prune(argument: str) -> bool:
    key, _, value = argument.lstrip("+").partition("=")
    return key in ("checkpoint", "prune") and value.lower() not in ("null", "false", "no")


def _names_a_sweep(argument: str) -> bool:
    key, _, value = argument.lstrip("+").partition("=")
    index = Path(value.strip("'\""), "sweep.json").expanduser()
    return key == "checkpoint" and os.path.exists(index)  # noqa: PTH110 (Path.exists raises for a long list of runs)


def _command_class(path: str) -> Any:
    return pkgutil.resolve_name(f"ssd_lightning.commands.{path}")


def _say_how_to_resume(arguments: Sequence[str], out: Path, on_cluster: bool) -> None:
    command = shlex.join(
        ["ssd", *(text for text in arguments if not text.lstrip("+").startswith("out=")), f"out={out}"]
    )
    how = "The cluster's jobs go on. To follow them again" if on_cluster else "To resume from the last finished epoch"
    print(f"Stopped. {how}: {command}", file=sys.stderr)


def _parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"ssd {name}", usage=f"ssd {name} [-m] [KEY=VALUE ...]", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", type=Path)
    parser.add_argument("-cn", "--config-name")
    return parser
