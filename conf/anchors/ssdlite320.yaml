# 3,234 boxes.
defaults:
  - default

grids: [20, 10, 5, 3, 2, 1]
k: 6
scales: [0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1.0]
