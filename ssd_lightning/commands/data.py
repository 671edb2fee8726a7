"""`ssd data`"""

from collections.abc import Collection

from rich.console import RenderableType

from ssd_lightning.commands.labels import labels_only, require_objects
from ssd_lightning.config import Config, build
from ssd_lightning.files import digest
from ssd_lightning.runs.folder import Run
from ssd_lightning.sweep.command import Command
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.work.survey import survey


class Survey(Command):
    work = staticmethod(survey)
    light = True

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        return labels_only(config)

    def check_settings(self, job: Job, machine: Machine) -> None:
        """The data's are checked as it is read."""

    def check_files(self, job: Job) -> str:
        catalog = build(job.config["data"], "data")
        fingerprint = self._read(catalog, *catalog.used())
        require_objects(catalog)
        return digest(fingerprint, list(self.notes))

    def shown(self, run: Run) -> list[RenderableType]:
        return [*super().shown(run), f"Page: {run.folder / 'data.html'}"]
