# @package _global_
# A MobileNet that trains, for real time on a CPU.
defaults:
  - override /augment: zoom
  - override /backbone: mobile
  - override /head: mobile
  - override /anchors: mobile
  - override /matcher: fast
  - override /loss: quality_focal
  - override /optimizer: mobile

data:
  size: 320

nms:
  iou: 0.55
