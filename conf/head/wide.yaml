defaults:
  - fused

channels: 160
