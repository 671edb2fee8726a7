# The zoom and flip of `maps`, but on the pixels, for a backbone that trains.
_target_: ssd_lightning.data.Augment
geometry:
  zoom: {_target_: ssd_lightning.data.Zoom, limit: 1.5, stretch: 1.2, shift: 0.0, visible: 0.3, p: 0.8}
  flip: {_target_: ssd_lightning.data.Flip, p: 0.5}
