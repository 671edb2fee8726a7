_target_: ssd_lightning.model.Anchors
grids: [20, 10, 5]
k: 4
zoom: 3.0
scales: null
ratios: null
steps: null
border: keep
