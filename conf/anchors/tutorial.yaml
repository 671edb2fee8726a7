# 16 boxes, each its cell.
defaults:
  - default

grids: [4]
k: 1
zoom: 1.0
