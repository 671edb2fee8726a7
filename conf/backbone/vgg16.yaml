_target_: ssd_lightning.model.SSDVGG16
name: vgg16.tv_in1k
pretrained: true
frozen: false
