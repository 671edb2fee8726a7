# Meant for loss=quality_focal.
_target_: ssd_lightning.training.TaskAlignedMatcher
top: 10
alpha: 1.0
beta: 6.0
