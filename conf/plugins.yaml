# In a file of their own, so that an experiment, which comes later, can choose others.
defaults:
  - override /hydra/sweeper: grid
  - override /hydra/launcher: local
