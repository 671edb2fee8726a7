defaults:
  - greedy

_target_: ssd_lightning.model.ClassAgnosticNMS
