_target_: ssd_lightning.model.TutorialHead
channels: 256
input_dropout: 0.25
dropout: 0.1
