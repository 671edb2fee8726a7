# The paper's Table 3, with 1 source layer: 8,664 boxes. It gives their number, and we chose their shapes.
defaults:
  - ssd300

grids: [38]
steps: [0.02666667]
k: [6]
scales:
  - [0.1, 0.2, 0.37, 0.54, 0.71, 0.88]
ratios:
  - [1, 1, 1, 1, 1, 1]
