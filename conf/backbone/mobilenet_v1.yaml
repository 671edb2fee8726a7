defaults:
  - timm

name: mobilenetv1_100.ra4_e3600_r224_in1k
frozen: false
