"""Our sweeper and launcher, as Hydra plugins. Both hand the work to the task function, which is a `Session`.

Every Hydra program on the machine imports this module, so it imports nothing but Hydra.
"""

from collections.abc import Sequence
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext
from omegaconf import DictConfig


class GridSweeper(Sweeper):
    """Hydra's basic sweeper, but it checks every job before it writes or launches anything, under any launcher."""

    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self.session = task_function
        self.parser = OverridesParser.create(config_loader=hydra_context.config_loader)
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> Any:
        params = [self.session.translate(f"{key}={values}") for key, values in self.params.items()]
        overrides = self.parser.parse_overrides(params + arguments)
        [batch] = BasicSweeper.split_arguments(overrides, None)
        assert self.launcher is not None
        return self.launcher.launch(batch, initial_job_idx=0) if self.session.prepare(batch) else None


class GroupLauncher(Launcher):
    """Sees a whole batch of jobs, so that they can share work. Its settings are those of the session's executor."""

    def __init__(self, **settings: Any) -> None:
        pass

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self.session = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        scores = self.session.launch(job_overrides)
        pairs = zip(job_overrides, scores, strict=True)
        return [
            JobReturn(list(overrides), status=JobStatus.COMPLETED, _return_value=score) for overrides, score in pairs
        ]
