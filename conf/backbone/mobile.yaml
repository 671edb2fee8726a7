defaults:
  - timm

name: mobilenetv3_large_100.ra_in1k
frozen: false
freeze_at: 3 # as far as stride 8, where a backward pass is dearest
