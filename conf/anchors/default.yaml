_target_: ssd_lightning.model.Anchors
grids: [16, 8, 4]
k: 4
zoom: 2.0
scales: null
ratios: null
steps: null
border: keep
