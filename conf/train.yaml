defaults:
  - plugins
  - data: default
  - augment: maps
  - backbone: timm
  - head: fused
  - anchors: default
  - matcher: ssd
  - coder: ssd
  - loss: multibox
  - optimizer: adamw
  - schedule: cosine
  - nms: greedy
  - logger: wandb
  - _self_
  - experiment: null

joint: false # variants share one backbone that trains: far cheaper, and an approximation
ema: null # the decay of a moving average of the weights, such as 0.999

monitor: null # val/voc07_map on VOC, val/map on COCO

trainer: # takes any argument of Lightning's Trainer
  _target_: pytorch_lightning.Trainer
  max_epochs: auto # fewer for more images
  max_steps: -1
  accelerator: auto
  devices: 1 # for each training; a sweep spreads its trainings over all the GPUs
  num_nodes: 1
  precision: auto
  gradient_clip_val: 10.0
  accumulate_grad_batches: 1
  check_val_every_n_epoch: auto
  sync_batchnorm: false
  num_sanity_val_steps: 0

cuda_graphs: false # on a GPU, replay each step as a CUDA graph; see docs/gpus.md

checkpoint: null # start from this detector's weights and settings
teacher: null # a trained detector, whose labels add the images of `unlabelled` to the training split
unlabelled: null # a folder of images
trust: false
seed: 0
out: null # a new dated folder under outputs/
dry_run: false
reuse: null # true keeps using the runs in out, although the code or the data has changed since
