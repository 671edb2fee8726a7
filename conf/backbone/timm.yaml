_target_: ssd_lightning.model.TimmBackbone
name: resnet18.a1_in1k
pretrained: true
frozen: true
layers: null
