"""A resolved config is plain dicts and lists. A dict with a `_target_` stands for what that callable returns."""

import inspect
import pkgutil
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ssd_lightning.errors import UserError, describe, suggest

Config = dict[str, Any]
JOINT_KEYS = ("anchors", "head", "matcher", "coder", "loss")  # variants that differ only in these can train jointly
REPLICATE_KEYS = ("seed", "data.fold")  # runs that differ only in these are one variant


def build(node: Any, key: str, **given: Any) -> Any:
    """Returns the object that `node` describes. `key` is its place in the config, and `given` are further arguments."""
    if isinstance(node, list):
        return [build(entry, f"{key}.{number}") for number, entry in enumerate(node)]
    if not isinstance(node, dict):
        return node
    arguments = {name: build(value, f"{key}.{name}") for name, value in node.items() if name != "_target_"}
    if "_target_" not in node:
        return arguments
    known = settings_of(node, key)
    for name in arguments:
        if known is not None and name not in known:
            raise unknown_key(f"{key}.{name}", [f"{key}.{setting}" for setting in known])
    try:
        return target_of(node, key)(**arguments | given)
    except UserError as error:
        raise error.within(key) from None
    except Exception as error:
        if type(error).__name__ not in ("ValueError", "TypeError", "MisconfigurationException"):
            raise
        raise UserError(f"The settings under {key} are refused ({describe(error)}): correct them.") from None


def target_of(node: Config, key: str) -> Callable[..., Any]:
    """Imports a node's `_target_`. A module that is not installed may be in the working directory."""
    target = str(node["_target_"])
    package = target.partition(".")[0]
    try:
        if package not in sys.modules and not find_spec(package) and PathFinder.find_spec(package, [str(Path.cwd())]):
            sys.path.append(str(Path.cwd()))
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        remedy = "correct it, or put its module in the working directory or on PYTHONPATH"
        raise UserError(f"{key}._target_={target} cannot be imported ({error}): {remedy}.") from None


def settings_of(node: Config, key: str) -> list[str] | None:
    """Returns the keys that a node's target takes, or None for any. Our keyword-only arguments are no keys."""
    target = target_of(node, key)
    parameters = inspect.signature(target).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY or not is_ours(target)]


def is_ours(target: object) -> bool:
    return getattr(target, "__module__", "").startswith("ssd_lightning.")


def unknown_key(key: str, known: list[str]) -> UserError:
    return UserError(f"{key} is not a setting that anything here reads: {suggest(key, known)}")


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every value with its dotted key. A list counts as one value, unless it holds dicts."""
    if isinstance(node, list) and any(isinstance(entry, dict) for entry in node):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        for name, value in node.items():
            yield from leaves(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, node


def targets(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields every `_target_` that `build` would reach, with the key of its node."""
    if isinstance(node, dict) and "_target_" in node:
        yield key, str(node["_target_"])
    for name, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from targets(value, f"{key}.{name}" if key else str(name))


def merged(base: Config, changes: Mapping[str, Any]) -> Config:
    result = dict(base)
    for name, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(name), dict)
        result[name] = merged(base[name], value) if both else value
    return result


def copied(source: Config, into: Config, key: str) -> Config:
    """Returns `into` with the value that `source` has at a dotted key."""
    name, _, rest = key.partition(".")
    nested = rest and isinstance(into.get(name), dict) and isinstance(source[name], dict)
    return into | {name: copied(source[name], into[name], rest) if nested else source[name]}


def without(config: Config, *keys: str) -> Config:
    """Returns a copy that lacks these dotted keys."""
    result = {name: value for name, value in config.items() if name not in keys}
    for name, _, rest in (key.partition(".") for key in keys):
        if rest and isinstance(result.get(name), dict):
            result[name] = without(result[name], rest)
    return result


def ranks(config: Config) -> int:
    return config["trainer"]["devices"] * config["trainer"].get("num_nodes", 1)


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """Returns each dotted key's last part, or the whole key where that part says too little or is not unique."""
    last_parts = {key: key.rpartition(".")[2] for key in keys}
    counts = Counter(last_parts.values())
    return {key: key if counts[part] > 1 or part == "_target_" else part for key, part in last_parts.items()}


def label(value: Any) -> str:
    """Returns a value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(label, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
