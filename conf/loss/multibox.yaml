_target_: ssd_lightning.training.MultiBoxLoss
box: smooth_l1
box_weight: 1.0
bias: -4.0
negatives: 3.0
