# @package _global_
# Liu et al., "SSD: Single Shot MultiBox Detector", with its schedule for VOC 07+12.
defaults:
  - override /augment: ssd
  - override /backbone: vgg16
  - override /head: plain
  - override /anchors: ssd300
  - override /matcher: ssd
  - override /loss: multibox
  - override /optimizer: sgd
  - override /schedule: step

data:
  size: 300
  batch_size: 32

trainer:
  max_epochs: -1
  max_steps: 120000
  gradient_clip_val: null
