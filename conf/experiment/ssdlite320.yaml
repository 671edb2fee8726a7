# @package _global_
# SSDLite320's network and boxes, from an ImageNet backbone. The schedule is ours, for one device.
defaults:
  - override /augment: ssd
  - override /backbone: mobilenet_v3
  - override /head: depthwise
  - override /anchors: ssdlite320
  - override /optimizer: fine_tune

data:
  size: 320
  batch_size: 32

trainer:
  max_epochs: 100
