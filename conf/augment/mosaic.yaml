# The zoom and flip of `zoom`, and half the time four such images in one.
defaults:
  - zoom

mix: {_target_: ssd_lightning.data.Mosaic, shift: 0.2, visible: 0.3, p: 0.5}
