# 8,732 boxes, with the paper's sizes for VOC.
defaults:
  - default

grids: [38, 19, 10, 5, 3, 1]
k: [4, 6, 6, 6, 4, 4]
scales: [0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05]
steps: [0.02666667, 0.05333333, 0.10666667, 0.21333333, 0.33333333, 1.0] # 8, 16, 32, 64, 100 and 300 of 300 pixels
