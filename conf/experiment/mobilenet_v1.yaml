# @package _global_
# SSD-MobileNet-v1's network and boxes. The schedule is ours, for one device.
defaults:
  - override /augment: ssd
  - override /backbone: mobilenet_v1
  - override /head: mobilenet_v1
  - override /anchors: mobilenet_v1
  - override /optimizer: fine_tune

data:
  size: 300
  batch_size: 32

trainer:
  max_epochs: 100
