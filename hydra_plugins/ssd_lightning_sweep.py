"""The launcher through which Hydra's sweepers hand their jobs to ssd_lightning.

Every Hydra program on the machine imports this module, so it imports nothing but Hydra.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig


class BatchLauncher(Launcher):
    """Gives its task function a whole batch of jobs at once, so that they can share work."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self.run_batch = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        pairs = zip(job_overrides, self.run_batch(job_overrides), strict=True)
        return [
            JobReturn(list(overrides), status=JobStatus.COMPLETED, _return_value=score) for overrides, score in pairs
        ]
