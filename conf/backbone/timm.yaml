_target_: ssd_lightning.model.TimmBackbone
name: vit_small_patch14_dinov2.lvd142m
pretrained: true
frozen: true
layers: null
