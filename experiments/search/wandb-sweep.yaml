# A search that W&B's service steers. Its agents run one trial at a time, so trials share no backbone.
#
#   wandb sweep experiments/search/wandb-sweep.yaml
#   wandb agent ENTITY/PROJECT/SWEEP_ID
method: bayes
metric:
  name: val/voc07_map
  goal: maximize
parameters:
  anchors.zoom: {min: 1.0, max: 4.0}
  matcher.threshold: {min: 0.3, max: 0.7}
command:
  - ssd
  - train
  # - data.root=DIR
  - ${args_no_hyphens}
