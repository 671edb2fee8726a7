_target_: hydra_plugins.ssd_lightning_sweep.GridSweeper
params: null # swept values from a YAML file, such as {anchors.k: "1,3,6"}
