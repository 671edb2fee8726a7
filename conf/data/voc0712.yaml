# VOC 07+12. data.root is the VOCdevkit folder. Validation images are held out of the training ones.
defaults:
  - default

root: VOCdevkit
train: [VOC2007/trainval, VOC2012/trainval]
val: null
test: VOC2007/test
