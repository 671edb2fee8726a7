_target_: ssd_lightning.model.PlainHead
channels: [512, 256]
batch_norm: false
unpadded: true
kernel: 3
