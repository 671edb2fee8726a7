_target_: ssd_lightning.model.Anchors
grids: [14, 7, 4]
k: 4
zoom: 2.0
scales: null
ratios: null
steps: null
border: keep
