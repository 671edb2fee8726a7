defaults:
  - adamw

lr: 0.002
backbone_rate: 0.4
