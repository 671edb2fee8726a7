defaults:
  - ssd

threshold: 0.4
