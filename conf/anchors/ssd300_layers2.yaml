# The paper's Table 3, with 2 source layers: 9,025 boxes. It gives their number, and we chose their shapes.
defaults:
  - ssd300

grids: [38, 19]
steps: [0.02666667, 0.05333333]
k: [4, 9]
scales:
  - [0.1, 0.1414, 0.1, 0.1]
  - [0.25, 0.25, 0.25, 0.45, 0.45, 0.45, 0.75, 0.75, 0.75]
ratios:
  - [1, 1, 2, 0.5]
  - [1, 2, 0.5, 1, 2, 0.5, 1, 2, 0.5]
