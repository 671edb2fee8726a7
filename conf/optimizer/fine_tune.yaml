# For a backbone that is trained too.
defaults:
  - adamw

lr: 0.001
backbone_rate: 1.0
