_target_: ssd_lightning.model.Anchors
grids: [20, 10, 5]
strides: null # in place of grids, such as [14, 28, 56]: grids that follow data.size
k: 4
zoom: 3.0
scales: null
ratios: null
steps: null
border: keep
