_target_: ssd_lightning.training.AdamW
lr: 0.003
weight_decay: 0.05
betas: [0.9, 0.999]
backbone_rate: 0.01
