_target_: ssd_lightning.training.Cosine
warmup: 0.05
floor: 0.0
