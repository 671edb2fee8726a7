_target_: hydra_plugins.ssd_lightning_sweep.GroupLauncher
executor: ssd_lightning.sweep.local.LocalExecutor
group_size: 16 # the most trainings that share one backbone pass
workers: 1 # groups at once without GPUs; with GPUs, as many as they can hold
