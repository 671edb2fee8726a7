defaults:
  - plain

channels: [512, 256, 256, 128]
batch_norm: true
unpadded: false
kernel: 1
