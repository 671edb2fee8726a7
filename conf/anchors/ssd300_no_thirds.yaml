# The paper's Table 2, without ratios 3 and 1/3: 7,760 boxes.
defaults:
  - ssd300

k: 4
