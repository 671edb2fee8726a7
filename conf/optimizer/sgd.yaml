_target_: ssd_lightning.training.SGD
lr: 0.001
weight_decay: 0.0005
momentum: 0.9
backbone_rate: 1.0
