# @package _global_
# An Optuna search that maximises `monitor`. Needs the `optuna` extra.
#
#   ssd train --config-dir experiments/search experiment=optuna data.root=DIR
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 24
    n_jobs: 8 # the trials of a batch train together, on one backbone pass
    sampler:
      seed: 0 # so that the same command with the same `out` asks for the same trials, and resumes
      n_startup_trials: 8
    params:
      anchors.zoom: interval(1, 4)
      matcher.threshold: interval(0.3, 0.7)
