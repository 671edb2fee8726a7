defaults:
  - greedy

_target_: ssd_lightning.model.SoftNMS
method: linear # or gaussian, which reads sigma in place of iou
sigma: 0.5
