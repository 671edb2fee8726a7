_target_: ssd_lightning.sweep.local.LocalExecutor
group_size: 16 # the most trainings that share one backbone pass; of those whose backbones train, at most 4 share a loader
workers: auto # groups at once on each GPU (auto: one for every 4 cores, at most 4), or on the CPU (auto: 1)
