_target_: ssd_lightning.training.OneCycle
warmup: 0.1
floor: 0.05
