"""What the process that forks a sweep's workers imports."""

from ssd_lightning.cli.startup import importing

with importing():
    import ssd_lightning.sweep.worker
    import ssd_lightning.work.train  # noqa: F401
