# 2,125 boxes at 320 pixels.
defaults:
  - default

strides: [8, 16, 32, 64]
k: 1
zoom: 3.0
