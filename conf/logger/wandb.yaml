_target_: ssd_lightning.runs.wandb_logger.WandbLogger
project: null # WANDB_PROJECT, or else ssd_lightning
entity: null
group: null # the name of the sweep's folder
tags: []
offline: false # with no login it is offline anyway
images: 0 # how many validation images to upload, with their boxes
checkpoints: false # log each best.ckpt as an artifact
patience: 30
