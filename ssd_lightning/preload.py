"""What the process that forks a sweep's workers imports."""

from ssd_lightning.process import importing

with importing():
    import ssd_lightning.commands.train
    import ssd_lightning.sweep.worker
    from ssd_lightning.runs.source import code_digests

    code_digests([ssd_lightning.commands.train.__name__])  # each worker checks them, and would parse the source again
