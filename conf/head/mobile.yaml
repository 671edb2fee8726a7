defaults:
  - fused

channels: 80
dropout: 0.0
global_context: true
