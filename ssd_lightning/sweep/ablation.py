"""An ablation compares each swept value with a baseline, from which it differs in that key alone."""

from ssd_lightning.config import REPLICATE_KEYS, leaves
from ssd_lightning.runs.sweep_folder import SweepFolder
from ssd_lightning.settings import component
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.sweep.results import writing
from ssd_lightning.sweep.sweep import Sweep


@component
class Ablation:
    """Runs jobs that change one key at a time, and records the first as the baseline."""

    def run(self, jobs: list[Job], sweep: Sweep) -> None:
        # Each job is given only the key that it changes. Its name and its row need its values of the others too.
        keys = list(dict.fromkeys(key for job in jobs for key in job.swept))
        keys.sort(key=lambda key: key in REPLICATE_KEYS)
        for job in jobs:
            values = dict(leaves(job.config)) | job.choices | job.swept
            job.swept = {key: values[key] for key in keys if key in values}
        sweep.check(jobs)
        if sweep.dry_run:
            sweep.print_plan(jobs)
            return
        sweep.enrol(jobs)
        with writing(sweep.out):
            folder = SweepFolder.read(sweep.out)
            folder.baseline = sweep.runs[jobs[0].identity].folder.name
            folder.save()
        sweep.run(jobs)
