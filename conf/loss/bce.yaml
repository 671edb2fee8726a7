_target_: ssd_lightning.training.BCELoss
box: l1
box_weight: 1.0
bias: -3.0
