# @package _global_
# "Understanding Object Detection Part 3: Single Shot Detector" (2019), which follows fast.ai's course.
defaults:
  - override /augment: tutorial
  - override /backbone: resnet34
  - override /head: tutorial
  - override /anchors: tutorial
  - override /matcher: tutorial
  - override /coder: tutorial
  - override /loss: bce
  - override /optimizer: adam
  - override /schedule: one_cycle

data:
  val: null
  holdout: 0.2
  size: 224
  batch_size: 64

trainer:
  max_epochs: 5
  gradient_clip_val: null
