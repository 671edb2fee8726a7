_target_: ssd_lightning.training.QualityFocalLoss
box: giou
box_weight: 2.0
bias: -4.6
beta: 2.0
