_target_: ssd_lightning.runs.loggers.TensorBoardLogger
