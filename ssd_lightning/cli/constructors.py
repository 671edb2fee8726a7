"""Reads a constructor's settings from its source, so that torch need not be imported."""

import ast
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

OURS = "ssd_lightning."


@cache
def settings_in_source(target: str) -> list[str] | None:
    """What `settings_of` gives for a class, or None if there is none of this name."""
    module, _, name = target.rpartition(".")
    for node in _statements(module):
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return settings_in_source(f"{resolve_name('.' * node.level + (node.module or ''), module)}.{name}")
        if isinstance(node, ast.ClassDef) and node.name == name:
            for init in (each for each in node.body if isinstance(each, ast.FunctionDef) and each.name == "__init__"):
                by_name = [] if module.startswith(OURS) else init.args.kwonlyargs
                return [each.arg for each in init.args.args[1:] + by_name]
            inherited = [
                key for base in node.bases for key in settings_in_source(f"{module}.{ast.unparse(base)}") or []
            ]
            fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
            own = [ast.unparse(each.target) for each in fields if "ClassVar" not in ast.unparse(each.annotation)]
            return list(dict.fromkeys(inherited + own))
    return None


def _statements(module: str) -> list[ast.stmt]:
    package, *rest = module.split(".")
    spec = find_spec(package)
    path = Path(spec.origin or "").parent.joinpath(*rest) if spec and spec.submodule_search_locations else None
    files = [path / "__init__.pyi", path / "__init__.py", path.with_suffix(".py")] if path else []
    return next((ast.parse(file.read_bytes()).body for file in files if file.exists()), [])
