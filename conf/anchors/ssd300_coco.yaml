# The paper's smaller sizes for COCO.
defaults:
  - ssd300

scales: [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]
