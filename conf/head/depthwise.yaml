_target_: ssd_lightning.model.DepthwiseHead
channels: [512, 256, 256, 128]
