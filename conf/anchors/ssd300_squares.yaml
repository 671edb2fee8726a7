# The paper's Table 2, without ratios 2 and 1/2 either: 3,880 boxes.
defaults:
  - ssd300

k: 2
