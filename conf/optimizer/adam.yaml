_target_: ssd_lightning.training.Adam
lr: 0.003
weight_decay: 0.0
betas: [0.9, 0.999]
backbone_rate: 1.0
