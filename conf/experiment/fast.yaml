# @package _global_
# The default recipe's frozen backbone and cache, on larger images and with an adaptive matcher.
defaults:
  - override /head: wide
  - override /anchors: fast
  - override /matcher: fast
  - override /loss: quality_focal

data:
  size: 448

nms:
  iou: 0.55
