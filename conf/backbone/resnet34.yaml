defaults:
  - timm

name: resnet34.a1_in1k
