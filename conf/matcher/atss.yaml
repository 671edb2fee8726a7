_target_: ssd_lightning.training.ATSSMatcher
cells: 9
