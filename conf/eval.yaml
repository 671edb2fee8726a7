defaults:
  - plugins
  - _self_

checkpoint: null
detections: null
split: val
trust: false
cuda_graphs: false # on a GPU, replay each step as a CUDA graph; see docs/gpus.md

# These, and nms, start from the checkpoint's config.
data:
  _target_: ssd_lightning.data.DetectionDataModule
trainer:
  _target_: pytorch_lightning.Trainer

out: null # a new dated folder under outputs/
dry_run: false
reuse: null # true keeps using the runs in out, although the code or the data has changed since
