_target_: ssd_lightning.data.Augment
geometry:
  rotate: {_target_: ssd_lightning.data.Rotate, degrees: 3, p: 0.5}
  flip: {_target_: ssd_lightning.data.Flip, p: 0.5}
transforms:
  lighting: {_target_: albumentations.RandomBrightnessContrast, brightness_limit: 0.05, contrast_limit: 0.05, p: 1}
