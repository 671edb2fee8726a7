"""The only uses of Hydra's private modules.

Its public API cannot put a folder of configs beside a package's, or run a sweep without taking over the process.
"""

from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig


def config_loader(config_dir: Path | None) -> ConfigLoader:
    """Returns a loader of our configs and those in `config_dir`. A Hydra that the caller has set up is left alone."""
    setup_globals()
    search_path = create_config_search_path("pkg://ssd_lightning.conf")
    if config_dir:
        search_path.prepend("command-line", f"file://{config_dir.resolve()}", anchor="schema")
    return ConfigLoaderImpl(search_path)


def hydra_context(loader: ConfigLoader, config: DictConfig) -> HydraContext:
    """Returns what Hydra's sweeper and launcher plugins are set up with."""
    return HydraContext(loader, Callbacks(config))
