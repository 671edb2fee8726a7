_target_: ssd_lightning.model.FusedHead
channels: 128
dropout: 0.1
global_context: false
residual_blocks: 0
