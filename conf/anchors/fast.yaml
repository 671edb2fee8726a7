# 1,360 boxes.
defaults:
  - default

grids: [32, 16, 8, 4]
k: 1
zoom: 4.0
