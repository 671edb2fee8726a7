# COCO 2017. Its test labels are not public.
defaults:
  - default
root: coco
train: train2017
val: val2017
test: null
archives:
  - url: https://s3.amazonaws.com/images.cocodataset.org/annotations/annotations_trainval2017.zip
    md5: f4bbac642086de4f52a3fdda2de5fa2c
    has: annotations/instances_train2017.json
  - url: https://s3.amazonaws.com/images.cocodataset.org/zips/val2017.zip
    md5: 442b8da7639aecaf257c1dceb8ba8c80
    has: val2017/000000000139.jpg
  - url: https://s3.amazonaws.com/images.cocodataset.org/zips/train2017.zip
    md5: cced6f7f71b7629ddf16f17bbcfab6b2
    has: train2017/000000000009.jpg
