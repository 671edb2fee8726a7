_target_: ssd_lightning.training.SSDMatcher
threshold: 0.5
ignore_above: null
second_choice: true
