_target_: ssd_lightning.training.Steps
warmup: 0.005
milestones: [0.666667, 0.833333]
factor: 0.1
