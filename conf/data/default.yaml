_target_: ssd_lightning.data.DetectionDataModule
root: null # a generated set of shapes
images: null
annotations: null
train: train
val: val
test: test
holdout: null # a fifth of the training images, and at most 500
group_by: null # folder, or a regular expression that finds a clip or a patient in a file's name
folds: null # such as 5, to cross-validate on the training and validation images together
fold: null # a sweep trains every fold
seed: 0
fraction: 1.0
keep: null # every class
drop: []
merge: null # such as {vehicle: [car, bus]}
case_sensitive: false
crowds_as_objects: false # true trains on annotations with iscrowd=1, such as CVAT's masks
download: false
size: 280
keep_aspect: false # true makes size the longer side of an input that has the images' shape
tile: null # a tile's side in the image's pixels, for small objects in large images
tile_overlap: 0.2
batch_size: 16
workers: null
cache_gb: 40.0 # the cap on the cache of frozen backbones' maps; 0 turns it off
