"""The entry point. It imports nothing heavy until there is work to do."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from ssd_lightning.cli.help import COMMANDS, GENERAL
from ssd_lightning.cli.startup import importing
from ssd_lightning.errors import UserError, suggest

_PLAIN = ("cache", "report", "compare", "predict", "export")  # these compose no config


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Gives the exit status: 0, 1 if a run did not finish, 2 for a user's mistake, 130 when interrupted."""
    command = arguments[0] if arguments else "--help"
    if {"-h", "--help"} & {command, *arguments}:
        print(COMMANDS.get(command, GENERAL), end="")
        return 0
    try:
        if command not in COMMANDS:
            raise UserError(f"{command} is not a command: {suggest(command, COMMANDS)}")
        if command in _PLAIN:
            return importlib.import_module(f"ssd_lightning.cli.{command}").run(arguments[1:])
        options = _parser(command).parse_intermixed_args(arguments[1:])
        from ssd_lightning.cli.session import Session

        if command == "promote":
            with importing():
                from ssd_lightning.cli.promote import promotion

            return Session(arguments, options, promotion(options)).run()
        return Session(arguments, options).run()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"ssd {command}", usage=f"ssd {command} [-m] [KEY=VALUE ...]", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path")
    parser.add_argument("-cn", "--config-name")
    return parser
