# VOC2007. data.root is the VOCdevkit folder. Validation images are held out of the training ones.
defaults:
  - default
root: VOCdevkit
train: VOC2007/trainval
val: null
test: VOC2007/test
archives:
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtrainval_06-Nov-2007.tar
    md5: c52e279531787c972589f7e41ab4ae64
    has: VOC2007/ImageSets/Main/trainval.txt
    inside: VOCdevkit
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtest_06-Nov-2007.tar
    md5: b6e924de25625d8de591ea690078ad9f
    has: VOC2007/ImageSets/Main/test.txt
    inside: VOCdevkit
