"""Digests of the source code that can change a result.

That is the code that a command's work and a config's `_target_`s import, directly or not. It is compared by its syntax
tree, so comments, docstrings, formatting and error messages do not count.
"""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.machinery import SOURCE_SUFFIXES
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from ssd_lightning.files import digest

PACKAGE = "ssd_lightning"
_ROOT = Path(__file__).parents[1]
# These modules and packages only show, log or file away what the others compute.
_NO_EFFECT = (
    *("cli", "api", "composition", "sweep", "report", "commands.arguments", "errors", "files", "limits", "process"),
    "inference.teacher",  # whose labels are part of the data's fingerprint
    *("training.callbacks.progress", "training.callbacks.tracking"),
    *("runs.folder", "runs.loggers", "runs.wandb_logger", "runs.redaction", "runs.provenance", "runs.source"),
)
# Read at import, so that they are the code that is running even if the files change later.
_OUR_FILES = {path: path.read_bytes() for path in sorted(_ROOT.rglob("*.py*")) if path.suffix in (".py", ".pyi")}

Import = tuple[str, str]  # a module, which may be relative, and the name that is taken from it or "*"


def code_digests(modules: Iterable[str]) -> dict[str, str]:
    """Returns a digest for each of these modules, and for each module that they import.

    Imports are followed through this package and the user's own files, but not into or within installed libraries.
    """
    digests: dict[str, str] = {}
    waiting = list(modules)
    seen = set(waiting)
    while waiting:
        module = waiting.pop()
        if _has_no_effect(module) or (path := _source_file(module)) is None:
            continue
        digests[module], imports = _parse(_read(path))
        if _is_library(module):
            continue
        reached = {module.rpartition(".")[0], *_imported_modules(imports, module, path)} - seen - {""}
        seen |= reached
        waiting += [name for name in reached if not _is_library(name)]
    return dict(sorted(digests.items()))


def package_digest() -> str:
    """Returns a digest of every byte of this package's source."""
    return digest([hashlib.sha256(source).hexdigest() for source in _OUR_FILES.values()])


def _has_no_effect(module: str) -> bool:
    return f"{module}.".startswith(tuple(f"{PACKAGE}.{name}." for name in _NO_EFFECT))


def _is_library(module: str) -> bool:
    top = module.partition(".")[0]
    if top == PACKAGE:
        return False
    installed = any({"site-packages", "dist-packages"} & set(place.parts) for place in _locations(top))
    return installed or top in sys.stdlib_module_names


def _locations(top: str) -> list[Path]:
    """Returns the file of a top-level module, or the folders of a top-level package. Nothing is imported."""
    if top == PACKAGE:
        return [_ROOT]
    if top == "__main__":
        script = getattr(sys.modules[top], "__file__", None)
        return [Path(script)] if script else []
    try:
        spec = find_spec(top)
    except ValueError:  # a module that was made in memory
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.origin else [])
    return [Path(place) for place in places]


def _source_file(module: str) -> Path | None:
    top, *rest = module.split(".")
    for location in _locations(top):
        path = location.joinpath(*rest)
        for file in (path / "__init__.py", path.with_suffix(".py") if rest else path):
            if file.suffix in SOURCE_SUFFIXES and _exists(file):
                return file
    return None


def _exists(file: Path) -> bool:
    return file in _OUR_FILES if file.is_relative_to(_ROOT) else file.is_file()


def _read(file: Path) -> bytes:
    return _OUR_FILES[file] if file in _OUR_FILES else file.read_bytes()


def _imported_modules(imports: Iterable[Import], importer: str, path: Path) -> Iterator[str]:
    """Yields the names of all that may be a module among these imports."""
    package = importer if path.stem == "__init__" else importer.rpartition(".")[0]
    for relative, name in imports:
        try:
            module = resolve_name(relative, package)
        except ImportError:  # it would fail in the importer too, if that line ever ran
            continue
        yield from (module, f"{module}.{name}")
        # Our packages import their public names on first use, from where their stub says.
        stub = _ROOT.parent.joinpath(*module.split("."), "__init__.pyi")
        if stub in _OUR_FILES:
            lazy_imports = _parse(_OUR_FILES[stub])[1]
            yield from (resolve_name(origin, module) for origin, public in lazy_imports if name in (public, "*"))


@cache
def _parse(source: bytes) -> tuple[str, list[Import]]:
    """Returns the digest of a module's syntax tree, and its imports."""
    imports: list[Import] = []

    # `ast.dump` would do, but its text differs between versions of Python.
    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(entry) for entry in node if not _is_docstring(entry)]
        if not isinstance(node, ast.AST):
            return repr(node)
        if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
            return ["Raise", plain(node.exc.func)]
        if isinstance(node, ast.Import):
            imports.extend((alias.name, "*") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imports.extend(("." * node.level + (node.module or ""), alias.name) for alias in node.names)
        fields = {name: plain(value) for name, value in ast.iter_fields(node) if value is not None and value != []}
        return [type(node).__name__, fields]

    try:
        return digest(plain(ast.parse(source))), imports
    except SyntaxError:  # a file that nothing has imported yet
        return digest(source), []


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
