_target_: ssd_lightning.training.FocalLoss
box: smooth_l1
box_weight: 1.0
bias: -4.6
alpha: 0.25
gamma: 2.0
