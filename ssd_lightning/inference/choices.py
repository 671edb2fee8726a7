"""Reading one choice of a config group without Hydra."""

from importlib.resources import files
from pathlib import Path

import yaml

from ssd_lightning.config import Config, without
from ssd_lightning.errors import UserError, describe, suggest

_CONF = Path(str(files("ssd_lightning.conf")))


def read_choice(group: str, choice: str | Path) -> Config:
    """Returns the config of a shipped choice, or of a YAML file, merged over the shipped choices in its `defaults`."""
    path = _find(group, str(choice))
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{group}={choice} cannot be read as YAML ({describe(error)}): correct it.") from None
    if not isinstance(config, dict):
        raise UserError(f"{group}={choice} holds no config: write a KEY: VALUE line for each option.")
    inherited: Config = {}
    for base in config.get("defaults", []):
        if base != "_self_":
            inherited |= read_choice(group, Path(str(base)).stem)
    return inherited | without(config, "defaults")


def _find(group: str, choice: str) -> Path:
    if choice.endswith((".yaml", ".yml")):
        return Path(choice).expanduser()
    shipped = {path.stem: path for path in sorted((_CONF / group).glob("*.yaml"))}
    if choice not in shipped:
        raise UserError(f"{group}={choice} is neither a choice nor a YAML file: {suggest(choice, shipped)}")
    return shipped[choice]
