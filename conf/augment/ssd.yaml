# The paper's, with its zoom-out.
_target_: ssd_lightning.data.Augment
geometry:
  zoom_out: {_target_: ssd_lightning.data.ZoomOut, limit: 4, p: 0.5}
  crop: {_target_: ssd_lightning.data.MinIoUCrop, ious: [null, 0, 0.1, 0.3, 0.5, 0.7, 0.9]}
  flip: {_target_: ssd_lightning.data.Flip, p: 0.5}
transforms: # each half the time
  brightness: {_target_: albumentations.RandomBrightnessContrast, brightness_limit: 0.125, contrast_limit: 0}
  contrast: {_target_: albumentations.RandomBrightnessContrast, brightness_limit: 0, contrast_limit: 0.5}
  saturation: {_target_: albumentations.ColorJitter, brightness: 0, contrast: 0, saturation: 0.5, hue: 0}
  hue: {_target_: albumentations.ColorJitter, brightness: 0, contrast: 0, saturation: 0, hue: 0.05}
