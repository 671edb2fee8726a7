_target_: ssd_lightning.model.SSDLiteMobileNet
name: mobilenetv3_large_100.ra_in1k
pretrained: true
frozen: false
reduced_tail: false
