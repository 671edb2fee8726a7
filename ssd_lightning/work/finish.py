from ssd_lightning.runs.folder import Metrics, Run
from ssd_lightning.runs.provenance import environment


def finish(run: Run, figures: Metrics) -> None:
    """Its status comes last, so that a run that says it is finished has all its files."""
    run.write_metrics(figures)
    run.write_environment(environment(run.config["trainer"]["accelerator"]))
    run.end("finished")
