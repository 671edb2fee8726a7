# @package _global_
defaults:
  - ssd300
  - override /anchors: ssd512

data:
  size: 512
