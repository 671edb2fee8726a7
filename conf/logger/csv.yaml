# Only each run's history.csv, which every logger leaves.
_target_: ssd_lightning.runs.loggers.Logger
