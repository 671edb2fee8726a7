# The config as it stands is the baseline. Each swept value is one variant that differs from it in that key alone.
defaults:
  - grid
  - _self_

_target_: ssd_lightning.sweep.ablation.Ablation
one_key_at_a_time: true
